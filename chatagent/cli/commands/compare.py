"""The `compare` command. The models run concurrently, and their replies are printed sequentially."""

import threading
from argparse import Namespace

from chatagent.api.chat import Chat
from chatagent.cli.commands.run import (
    EXIT_PAUSED,
    confirm_model_download,
    read_prompt,
    resolve_or_create_thread,
)
from chatagent.cli.output import EventPrinter, print_json, print_lines, print_note
from chatagent.events import Answered, Asked, Event
from chatagent.presentation.labels import format_trial_name
from chatagent.presentation.message_details import render_answer_stats
from chatagent.presentation.spans import Span
from chatagent.records import shorten_checkpoint_id
lazy from chatagent.runtime.compare import build_candidate_overrides


def handle_compare(chat: Chat, options: Namespace) -> int:
    """Send a new prompt, or the last one, to each model and preset, and print the replies.

    Returns:
        `EXIT_PAUSED` if the reply that becomes the head has a tool call awaiting approval, or else 0.
    """
    models, presets = options.models or [], options.preset_names or []
    candidate_overrides = build_candidate_overrides(models, presets)
    for overrides in candidate_overrides:
        chat.config.with_options(overrides)  # rejects an invalid setting before a thread is created
    text, attachments = (None, options.attach or []) if options.text is None else read_prompt(options)
    thread_id = (
        chat.resolve_thread_id(options.thread) if text is None else resolve_or_create_thread(chat, options)
    )
    thread = chat.open_thread(thread_id, printer := _ComparisonPrinter(options.json))
    for overrides in candidate_overrides:
        confirm_model_download(thread.view, overrides, options)
    try:
        answers = thread.compare(
            text, models=models, presets=presets, at=options.at, attach=attachments, **options.settings
        )
    finally:
        printer.finish()
    selected = next(answer for answer in answers if answer.checkpoint == thread.head)
    if options.json:
        print_json([answer.to_json() for answer in answers])
    else:
        name = format_trial_name(selected.model, selected.preset)
        print_note(
            f"The thread continues with {name}. "
            "`switch CHECKPOINT` selects another reply, and `diff A B` compares two."
        )
        if selected.pending:
            print_note("Waiting for approval: `show` prints the tool call; run `approve` or `reject`.")
    return EXIT_PAUSED if selected.pending else 0


class _ComparisonPrinter(EventPrinter):
    """A listener that streams one run at a time, and buffers the other runs' events until that run ends."""

    def __init__(self, quiet: bool | None) -> None:
        super().__init__(quiet)
        self._pending_events: dict[str, list[Event]] = {}  # by run ID; the first run is being printed
        self._lock = threading.Lock()

    def __call__(self, event: Event) -> None:
        with self._lock:
            if self._quiet or not (isinstance(event, Asked) or event.run in self._pending_events):
                return super().__call__(event)
            self._pending_events.setdefault(event.run, []).append(event)
            for run_id, events in list(self._pending_events.items()):
                while events:
                    self._print_event(next_event := events.pop(0))
                    if isinstance(next_event, Answered):
                        del self._pending_events[run_id]
                if run_id in self._pending_events:
                    break
            return None

    def _print_event(self, event: Event) -> None:
        if isinstance(event, Asked):
            print_lines([[Span(f"── {format_trial_name(event.model, event.preset)}", "accent")]])
        elif isinstance(event, Answered):
            self.finish()
            checkpoint_span = Span(f"checkpoint {shorten_checkpoint_id(event.answer.checkpoint)} · ", "dim")
            print_lines([[checkpoint_span, *render_answer_stats(event.answer)], []])
        else:
            super().__call__(event)
