"""Permanent erasure: deleting threads and branches, and planning and applying the redactions of `forget`."""
