"""Sets up the sample conversation and workspace for `chatagent demo --tui`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from chatagent.api.chat import Chat
from chatagent.config.settings import Config
from chatagent.history.file_versions import record_file_write
from chatagent.history.view import ThreadView
lazy from chatagent.agent.tools.workspace import Workspace

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# `data/` is inside the package in a wheel, and next to the package in a source checkout.
DATA_DIRECTORY = (
    _PACKAGE_DIRECTORY / "data"
    if (_PACKAGE_DIRECTORY / "data").is_dir()
    else _PACKAGE_DIRECTORY.parent / "data"
)


def create_sample_chat_factory(directory: Path, theme: str | None = None) -> Callable[[], Chat]:
    """Create the sample database and workspace in `directory`, and return a function that opens the chat."""
    (workspace := directory.resolve() / "trip").mkdir()
    presets = {"forgetful": {"model": "echo", "window": 1}}

    def open_chat() -> Chat:
        return Chat(
            config=Config(
                db=directory / "sample.db", model="echo", workspace=workspace, presets=presets, theme=theme
            )
        )

    with open_chat() as chat:
        (thread_id,) = chat.import_from(DATA_DIRECTORY / "sample.json").threads
        _write_sample_files(chat.open_history(thread_id).view, workspace)
    return open_chat


def _write_sample_files(view: ThreadView, workspace: Path) -> None:
    """Repeat the sample's `write_file` calls in `workspace`, because an export does not contain files."""
    for step in view.list_steps():
        if step.next == ("tools",):
            for call in view.load_messages(step.id)[-1].tool_calls:
                Workspace(workspace, partial(record_file_write, view, step.id)).write_file(**call.args)
