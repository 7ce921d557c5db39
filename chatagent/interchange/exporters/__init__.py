"""Serializers that convert threads to an export file."""
