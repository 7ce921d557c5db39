"""Each command's function, by the name that `keys.py` gives it."""

from collections.abc import Callable
from typing import Any

from chatagent.tui.commands import (
    compare,
    conversation,
    debug,
    erase,
    models,
    navigation,
    restore,
    settings,
    threads,
    time_travel,
)
from chatagent.tui.shell import Shell

_ALL: list[Callable[[Shell], Any]] = [
    conversation.cancel, conversation.edit, conversation.retry, conversation.replay,
    conversation.replay_onward, conversation.replay_all, conversation.remove, conversation.pin,
    conversation.leave_out, conversation.approve, conversation.approve_all, conversation.reject,
    conversation.edit_arguments, conversation.abandon, conversation.continue_reply,
    navigation.back, navigation.timeline, navigation.threads, navigation.scroll_up, navigation.scroll_down,
    navigation.fold, navigation.copy, navigation.copy_code, navigation.context, navigation.summary,
    navigation.external_editor, navigation.help, navigation.leave, navigation.dismiss,
    navigation.earlier_prompts, navigation.actions, navigation.raw,
    models.choose_model, models.default_model, models.add_server, models.parameters, models.choose_preset,
    settings.memory, settings.earlier_system, settings.set_window, settings.shrink_window,
    settings.grow_window, settings.system_prompt, settings.choose_theme, settings.light_or_dark,
    threads.new_thread, threads.open_thread, threads.rename, threads.tag, threads.filter_threads,
    threads.search, threads.attach, threads.detach, threads.import_chats, threads.export, threads.backup,
    threads.copy_thread,
    time_travel.previous_version, time_travel.next_version, time_travel.go_here, time_travel.undo,
    time_travel.redo, time_travel.steps, time_travel.mark, time_travel.diff, time_travel.inspect,
    time_travel.name_branch, time_travel.pick, restore.restore,
    compare.compare, compare.replay_with, compare.keep_answer, compare.stop_answer,
    compare.diff_answers, compare.previous_answer, compare.next_answer,
    debug.graph, debug.toggle_breakpoint, debug.choose_breakpoint, debug.step,
    debug.trace, debug.state, debug.set_channel, debug.graph_values, debug.record,
    debug.check,
    erase.delete, erase.prune_branch, erase.prune_others, erase.forget, erase.forget_text,
]  # fmt: skip
FUNCTIONS = {function.__name__: function for function in _ALL}
