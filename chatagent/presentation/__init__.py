"""Formatting and rendering of user-facing text, shared by the CLI and the TUI."""
