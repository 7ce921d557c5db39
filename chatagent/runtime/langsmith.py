"""LangSmith tracing, which only the `langsmith` setting enables.

`LANGSMITH_TRACING` does not enable it, because that variable is usually set for other projects.
"""

import os
from contextlib import AbstractContextManager

lazy from langchain_core.tracers.langchain import wait_for_all_tracers
lazy from langsmith import tracing_context

TRACING_NOTICE = "Tracing is on: this chat is sent to LangSmith."


def configure_tracing(enabled: bool) -> AbstractContextManager[None]:
    """Return a context manager that sets tracing, also for the tasks and executors started in it."""
    return tracing_context(enabled=enabled)


def disable_process_tracing() -> None:
    """Disable tracing through the environment, for Python threads that a node starts without its context."""
    os.environ["LANGSMITH_TRACING_V2"] = "false"  # takes precedence over the three equivalent variables
    # LangChain raises if these are set without tracing
    for name in ("LANGCHAIN_TRACING", "LANGCHAIN_HANDLER"):
        os.environ.pop(name, None)


def flush_traces() -> None:
    """Wait until all buffered traces have been sent to LangSmith."""
    wait_for_all_tracers()
