"""The commands that cannot be undone: `delete`, `prune` and `forget`."""

from argparse import Namespace

from chatagent.api.chat import Chat
from chatagent.cli.commands.manage import open_selected_history, print_result
from chatagent.cli.input import confirm_erasure, read_text_argument
from chatagent.presentation.erasure_flows import (
    ErasureFlow,
    prepare_delete,
    prepare_forget_message,
    prepare_forget_text,
    prepare_prune,
)


def handle_delete(chat: Chat, options: Namespace) -> None:
    """Delete the selected thread, after confirmation."""
    history = open_selected_history(chat, options)
    _run_flow(prepare_delete(history), history, options)


def handle_prune(chat: Chat, options: Namespace) -> None:
    """Delete the branch at `options.checkpoint`, or all branches but the current one, after confirmation."""
    history = open_selected_history(chat, options)
    _run_flow(prepare_prune(history, options.checkpoint), history, options)


def handle_forget(chat: Chat, options: Namespace) -> None:
    """Redact `options.text` in all threads, or `options.message` in the selected one, after confirmation."""
    if options.text is not None:
        _run_flow(
            prepare_forget_text(chat, chat.store.catalog, read_text_argument(options.text)), chat, options
        )
    else:
        history = open_selected_history(chat, options)
        message = history.find_message_to_forget(options.message, options.at)
        _run_flow(prepare_forget_message(history, message, options.at), history, options)


def _run_flow[Target](flow: ErasureFlow[Target], target: Target, options: Namespace) -> None:
    """Ask for confirmation on standard error, execute `flow` on `target`, and print its report."""
    if flow.question is not None:
        confirm_erasure(flow.question, options.yes)
    result = flow.execute(target)
    print_result(options, result.json, result.text)
