"""Editing text in an external editor: $VISUAL, $EDITOR or the platform's default."""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from chatagent.errors import ChatError
from chatagent.system.directories import get_cache_directory
from chatagent.system.file_content import read_file_text
from chatagent.system.signals import SIGNAL_POLL_SECONDS, handle_termination_signals


def edit_text(text: str, save_draft: Callable[[str], object]) -> str:
    """Open `text` in the user's editor, wait for the editor to exit, and return the edited text.

    If this process receives SIGHUP or SIGTERM meanwhile, the editor is terminated, the file's content is
    passed to `save_draft`, and SIGTERM is raised again.

    Raises:
        ChatError: The editor cannot be started or exits with an error, or the file is no longer readable.
    """
    is_windows = os.name == "nt"
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or ("notepad" if is_windows else "vi")
    failure = ChatError(f"The editor {editor!r} failed, so nothing was changed.", "Check $EDITOR.")
    termination_requests, is_editor_signalled = list[bool](), False
    with _create_editor_directory() as directory:
        (path := directory / "message.md").write_text(text + "\n", "utf-8")
        # Install the handler before the editor starts, so that no signal is missed.
        with handle_termination_signals(lambda: termination_requests.append(True)):
            try:
                process = subprocess.Popen([*split_command(editor), path])
            except (OSError, ValueError) as error:
                raise failure from error
            while process.returncode is None:
                if termination_requests and not is_editor_signalled:
                    process.terminate()  # only once: a second signal could interrupt the editor's save
                    is_editor_signalled = True
                with suppress(subprocess.TimeoutExpired):
                    process.wait(SIGNAL_POLL_SECONDS)
            if process.returncode and not termination_requests:
                raise failure
            text = read_file_text(path).removesuffix("\n")
    if termination_requests:
        save_draft(text)
        signal.raise_signal(signal.SIGTERM)  # for the handler that was installed before the editor opened
    return text


def split_command(command: str, is_windows: bool = os.name == "nt") -> list[str]:
    """Split `command` into arguments as a shell does. On Windows, backslashes are literal."""
    return shlex.split(command.replace("\\", "\\\\") if is_windows else command)


def delete_orphaned_editor_files() -> None:
    """Delete the temporary editor directories that a killed chatagent process left behind."""
    for directory in (get_cache_directory() / "editing").glob("*/"):
        with suppress(OSError):  # a running process holds the lock
            with FileLock(directory / "lock", timeout=0):
                pass
            shutil.rmtree(directory)


@contextmanager
def _create_editor_directory() -> Iterator[Path]:
    """Yield a locked temporary directory for the edited file and the editor's swap files.

    It is inside the cache directory, so that an erasure can find and delete it.
    """
    delete_orphaned_editor_files()
    (parent := get_cache_directory() / "editing").mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as directory, FileLock(Path(directory, "lock")):
        yield Path(directory)
