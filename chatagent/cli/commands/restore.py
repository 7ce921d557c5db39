"""The `restore` command."""

import sys
from argparse import Namespace

from chatagent.api.chat import Chat
from chatagent.cli.commands.manage import open_selected_history, print_result
from chatagent.cli.input import ask_yes_no, require_confirmation
from chatagent.cli.output import print_lines, print_note
from chatagent.presentation.restore_flow import RestoreFlow


def handle_restore(chat: Chat, options: Namespace) -> int:
    """Restore the files that the agent wrote to their content at `options.checkpoint`.

    The diff is printed before confirmation. A file that the user has modified needs its own confirmation,
    even with `--yes`.

    Returns:
        1 if a file could not be restored, or else 0.
    """
    history = open_selected_history(chat, options)
    flow = RestoreFlow(history.plan_to_restore(options.checkpoint))
    print_lines(flow.render_diff(), sys.stderr)
    if (file_count := len(flow.plan.changes) - len(flow.file_questions)) and not options.yes:
        require_confirmation(flow.format_question(file_count), refusal_effect="no file was changed")
    answers = {path: ask_yes_no(question) for path, question in flow.file_questions.items()}
    result = flow.execute(history, answers)
    for warning in result.warnings:
        print_note(warning)
    print_result(
        options, result.json, result.text + (" `undo` reverts the restore." if result.can_undo else "")
    )
    return int(result.has_failures)
