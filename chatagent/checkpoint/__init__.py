"""The checkpoint storage format: content-addressed messages, serialization and the SQLite schema."""
