"""Editing an input's text in the user's `$VISUAL` or `$EDITOR`."""

from typing import Any

from textual.app import App, SuspendNotSupported

from chatagent.errors import ChatError
from chatagent.system.editor import edit_text
from chatagent.tui.widgets.editor import Editor


def edit_in_external_editor(app: App[Any], editor: Editor) -> None:
    """Suspend `app`, open the text of `editor` in the external editor, and replace it with the result.

    Raises:
        ChatError: The terminal does not support suspending the app, or the external editor failed.
    """
    try:
        with app.suspend():
            try:
                return editor.set_text(edit_text(editor.text, editor.set_text))
            # Raised after the `with` block, because Textual does not resume if an exception leaves it.
            except ChatError as error:
                editor_error = error
    except SuspendNotSupported:
        raise ChatError("This terminal cannot suspend the app to run an external editor.") from None
    raise editor_error
