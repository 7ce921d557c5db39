"""Settings: their declarations, their validation, and the config file."""
