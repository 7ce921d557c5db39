"""The adapters that run the built-in graph and a user's graph through one interface."""
