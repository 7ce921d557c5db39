"""The SQLite back end: its store, checkpoint saver and migration."""
