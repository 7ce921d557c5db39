"""The platform-specific directories for the user's configuration, data and cache."""

from pathlib import Path

lazy from platformdirs import PlatformDirs


def get_user_directories() -> PlatformDirs:
    """Return chatagent's directories on this platform."""
    return PlatformDirs("chatagent")


def get_config_path() -> Path:
    """Return the path of the config file, which may not exist."""
    return get_user_directories().user_config_path / "config.toml"


def get_cache_directory() -> Path:
    """Return the path of the cache directory, which may not exist."""
    return get_user_directories().user_cache_path
