"""Conversion of a graph's exception to a `GraphFailure` that points at the user's own code."""

import os
import re
import site
import sysconfig
import traceback
from pathlib import Path

from chatagent.errors import GraphFailure, describe_exception

_LIBRARY_PATH_PREFIXES = (
    *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")),
    site.getusersitepackages(),
    str(Path(__file__).parent.parent) + os.sep,
    "<",
)
_MAX_FRAMES = 20


def is_user_file(path: str) -> bool:
    """Return whether `path` is user code: not the standard library, an installed package or chatagent."""
    return not path.startswith(_LIBRARY_PATH_PREFIXES) and "site-packages" not in path


def get_failed_node_path(error: BaseException) -> list[str]:
    """Return the names of the nested nodes in which `error` was raised, outermost first."""
    # LangGraph adds a note for each task that the exception propagates through, innermost first.
    return re.findall(r"During task with name '(.*?)'", "\n".join(getattr(error, "__notes__", ())))[::-1]


def wrap_run_error(error: Exception, hint: str) -> GraphFailure:
    """Return a `GraphFailure` for an `error` from a run, naming the failed node and source line."""
    node_suffix = f" in {' > '.join(node_path)}" if (node_path := get_failed_node_path(error)) else ""
    missing_key = error.args[0] if isinstance(error, KeyError) and error.args else None
    return GraphFailure(
        f"The graph failed{node_suffix}{_format_error_suffix(error)}",
        hint,
        format_user_traceback(error),
        missing_key,
    )


def wrap_load_error(label: str, error: BaseException) -> GraphFailure:
    """Return a `GraphFailure` for an `error` raised while loading the graph that `label` names."""
    return GraphFailure(
        f"{label} failed to load{_format_error_suffix(error)}", "", format_user_traceback(error)
    )


def format_user_traceback(error: BaseException) -> str:
    """Format the innermost frames of `error` in user code, and the library frame that raised it, if any.

    Paths are relative to the working directory. Returns "" if no frame is in user code.
    """
    frames = traceback.extract_tb(error.__traceback__)
    if not (user_frames := _list_user_frames(error)):
        return ""
    selected_frames = user_frames[-_MAX_FRAMES:] + [frames[-1]] * (frames[-1] != user_frames[-1])
    text = "".join(traceback.format_list(selected_frames))
    return text.replace(f'File "{Path.cwd()}{os.sep}', 'File "') + describe_exception(error)


def _format_error_suffix(error: BaseException) -> str:
    """Return " (FILE, line N): ERROR." for the innermost user frame, or ": ERROR." if there is none."""
    user_frames = _list_user_frames(error)
    location = (
        f" ({Path(user_frames[-1].filename).name}, line {user_frames[-1].lineno})" if user_frames else ""
    )
    return f"{location}: {describe_exception(error).rstrip('.')}."


def _list_user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [frame for frame in traceback.extract_tb(error.__traceback__) if is_user_file(frame.filename)]
