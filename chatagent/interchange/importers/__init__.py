"""Parsers that convert an export file to a `Conversation`."""
