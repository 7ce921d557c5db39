"""The exceptions that chatagent reports to the user, each with a cause, a hint and an exit code."""

import re

# Matches a password in a URL's user info or in its `password` query parameter. The user info extends to the
# last `@`, because passwords often contain an unescaped `@`.
_URL_PASSWORD_PATTERN = re.compile(
    r"(?:(?<=[a-z]://)|(?<=[a-z]:/))([^\s:/@]*:)\S+(?=@)|([?&]password=)[^&\s]+"
)


def mask_password(text: str) -> str:
    """Return `text` with the password of each URL in it replaced by `***`."""
    return _URL_PASSWORD_PATTERN.sub(lambda match: f"{match[1] or match[2]}***", text)


class ChatError(Exception):
    """The base class of the errors that the user can act on. URL passwords are masked in its text.

    Attributes:
        cause: A description of the failure.
        hint: The suggested fix, or "". It names an option as a Python keyword in backticks (`db=`,
            `adopt=True`, `graph="NAME"`), which the CLI and the TUI display as a flag.
        exit_code: The CLI's exit code for this error.
    """

    exit_code = 1

    def __init__(self, cause: str, hint: str = "") -> None:
        self.cause, self.hint = mask_password(cause), mask_password(hint)
        super().__init__(self.cause)

    def __str__(self) -> str:
        return f"{self.cause} {self.hint}".strip()


class UsageError(ChatError):
    """An argument or a setting is invalid. Nothing was changed."""

    exit_code = 2


class AmbiguousAnswer(UsageError):
    """The text that answers an interrupt looks like a refusal, but would reach the graph as truthy."""


class ServerChanged(ChatError):
    """The thread's model now resolves to a server that the user has not confirmed for this thread."""


class StorageError(ChatError):
    """The database cannot be read or written."""


class ReadOnlyError(StorageError):
    """A write was refused: the database belongs to another program, or the database role is read-only."""


class UnloadableState(ChatError):
    """A checkpoint contains an object whose class is missing, is not allowed or has changed incompatibly."""


class ModelFailure(ChatError):
    """The model call failed or returned no usable reply. The prompt remains stored."""


class GraphFailure(ModelFailure):
    """A user graph's code raised an exception.

    Attributes:
        traceback: The formatted traceback of the exception.
        missing_key: The key if the exception was a `KeyError`, and otherwise None.
    """

    def __init__(self, cause: str, hint: str, traceback: str, missing_key: object = None) -> None:
        super().__init__(cause, hint)
        self.traceback, self.missing_key = traceback, missing_key


class CaseMismatch(ChatError, AssertionError):
    """The graph's current behaviour differs from a recorded case."""


class EffectNotAllowed(ChatError):
    """A check reached a recorded approval, which is replayed only with `allow_effects`."""


class RequestTooLong(ModelFailure):
    """The server rejected a request that exceeds the context size. `ModelClient` has lowered its estimate."""


class Cancelled(ChatError):
    """The user cancelled the action. The output that was received until then is stored."""

    exit_code = 130

    def __init__(self) -> None:
        super().__init__("Cancelled.")


def describe_exception(error: BaseException) -> str:
    """Return the type and message of `error` on one line.

    A `ChatError` is described without its type, and an exception group by its first exception.
    """
    if isinstance(error, BaseExceptionGroup):
        return describe_exception(error.exceptions[0])
    if isinstance(error, ChatError):
        return str(error)
    return f"{type(error).__name__}: {' '.join(str(error).split())}".rstrip(": ")


def make_missing_extra_error(feature: str, extra: str) -> ChatError:
    """Return the error for a `feature` whose optional dependency group, `extra`, is not installed."""
    return ChatError(
        f"{feature} needs the `{extra}` extra.",
        f'In a checkout of chatagent, run: pip install ".[{extra}]"',
    )
