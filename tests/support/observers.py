"""Helpers that collect what the program wrote to disk or reported to a listener."""

from chatagent.events import Notice


def read_stored_bytes(home):
    """Return the concatenated contents of the database, its WAL and the cache files under `home`."""
    files = [*home.glob("chat.db*"), *home.glob("cache/**/*")]
    return b"".join(path.read_bytes() for path in files if path.is_file())


def collect_notices(thread):
    """Replace the listener of `thread`, and return the list to which it appends each notice's text."""
    texts = []
    thread.listener = lambda event: isinstance(event, Notice) and texts.append(event.text)
    return texts
