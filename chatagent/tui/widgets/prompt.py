"""The prompt input and its suggestion list: commands after `/`, files after `@`, and prompt history."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from textual import events
from textual.containers import Vertical
from textual.message import Message
from textual.strip import Strip

from chatagent.errors import ChatError
from chatagent.presentation.spans import Line, Span
from chatagent.text import escape_controls, pluralize, truncate_to_line
from chatagent.tui import mentions
from chatagent.tui.keymap import COMMANDS_BY_EDITING_KEY, TuiCommand, build_bindings, format_key_label
from chatagent.tui.mentions import MENTION_PATTERN, MentionedFiles
from chatagent.tui.widgets.editor import Editor
from chatagent.tui.widgets.virtual_list import VirtualList

_MAX_VISIBLE_ROWS = 8
# The names that other chat clients use for these commands.
_COMMAND_ALIASES = {"leave": "exit", "new_thread": "clear", "earlier_prompts": "history"}
_MAX_SCANNED_CHARACTERS = 20_000  # longer text was pasted, and scanning it on every key would be slow


class Suggestion(NamedTuple):
    """One row of the suggestion list.

    Attributes:
        line: The displayed row.
        text: The replacement for the mention at the cursor or, in a history search, for the entire input.
        command: The name of the command to run instead of inserting text.
    """

    line: Line
    text: str = ""
    command: str = ""


class SuggestionList(VirtualList, can_focus=False):
    """The completion list above the input. The input keeps the focus and moves this list's cursor."""

    always_shows_cursor = True

    class Toggled(Message):
        """Posted when the list opens or closes."""

    def __init__(self) -> None:
        super().__init__()
        self.items: list[Suggestion] = []
        self.container = Vertical(self, id="suggestions")
        self.container.display = False

    def show_suggestions(self, items: list[Suggestion], title: str = "", cursor: int = 0) -> None:
        """Show `items` under `title` with the cursor at index `cursor`, or hide the list if `items` is empty.

        Nothing changes if the list already has these items.
        """
        if items != self.items:
            if self.container.display != bool(items):
                self.post_message(self.Toggled())
            self.container.display, self.container.border_title = bool(items), title
            self.items, self.styles.height = items, min(len(items), _MAX_VISIBLE_ROWS)
            self.reset_blocks(len(items))
            self.move_cursor(cursor)

    def render_block(self, index: int, width: int) -> Sequence[Strip]:
        return [self.palette.to_strip(self.items[index].line)]

    def handle_block_click(self, was_selected: bool) -> None:
        """Select a suggestion on the first click."""
        super().handle_block_click(was_selected=True)


class PromptInput(Editor):
    """The main message input, with slash commands, `@` file mentions and prompt history search."""

    BINDINGS = build_bindings("input")

    @dataclass
    class CommandRequested(Message):
        """Posted to run the command `name`, after a slash command or a key that also edits text."""

        name: str

    def __init__(self, placeholder: str, list_commands: Callable[[], list[TuiCommand]]) -> None:
        super().__init__(placeholder=placeholder, clear_on_submit=True)
        self.suggestions, self._list_commands = SuggestionList(), list_commands
        self.searched_prompts: list[str] | None = None  # newest first; None unless a history search is open
        # Only typed mentions attach files, because pasted text may contain `@` and a file name by chance.
        self._typed_mentions: dict[str, MentionedFiles] = {}
        self._suggestion_state: object = None
        self._is_typing = False

    def get_mentioned_files(self, text: str) -> MentionedFiles:
        """Return the combined files of the `@` mentions in `text` that were typed rather than pasted."""
        names = dict.fromkeys(MENTION_PATTERN.findall(text)) if self._typed_mentions else {}
        resolved_mentions = [self._typed_mentions[name] for name in names if name in self._typed_mentions]
        files = list(dict.fromkeys(file for resolved in resolved_mentions for file in resolved.files))
        return MentionedFiles(
            files,
            sum(resolved.skipped_count for resolved in resolved_mentions),
            any(resolved.exceeds_limit for resolved in resolved_mentions),
        )

    def consume_mentioned_files(self, text: str) -> list[Path]:
        """Return the files to attach to `text` when it is sent, and clear the recorded mentions.

        Raises:
            ChatError: A mentioned directory or glob matches too many files.
        """
        if (mentioned := self.get_mentioned_files(text)).exceeds_limit:
            cause = (
                f"A mentioned directory or glob has over {mentions.MAX_FILES} files, or is too large to scan."
            )
            raise ChatError(cause, "Use a narrower path or glob.")
        self._typed_mentions = {}
        return mentioned.files

    def search_prompt_history(self, prompts: list[str]) -> None:
        """Start a search of `prompts`, ordered newest first, with the input's text as the query."""
        self.searched_prompts, self._suggestion_state = prompts, None
        self.refresh_suggestions()

    def dismiss_suggestions(self) -> None:
        """End any history search, and hide the suggestions until the text or the cursor changes."""
        self.searched_prompts = None
        self.suggestions.show_suggestions([])

    def refresh_suggestions(self) -> None:
        """Update the suggestions if the text or the cursor has changed since the last update."""
        if (state := (self.text, self.cursor_location)) == self._suggestion_state:
            return
        self._suggestion_state, text = state, self.text
        if self.searched_prompts is not None:
            items = _suggest_prompts(self.searched_prompts, text)[::-1]  # newest last, next to the input
            self.suggestions.show_suggestions(items, "Earlier prompts: type to search", len(items) - 1)
        elif not self._is_typing or len(text) > _MAX_SCANNED_CHARACTERS:
            self.suggestions.show_suggestions([])
        elif mention := self._find_mention_at_cursor():
            self.suggestions.show_suggestions(self._suggest_files(mention[1]), "Files")
        else:
            self.suggestions.show_suggestions(
                _suggest_commands(text, self._list_commands()) if text.startswith("/") else [], "Commands"
            )

    def accept_suggestion(self) -> None:
        """Apply the highlighted suggestion: run its command, insert its prompt or complete the mention."""
        suggestion, mention = self.suggestions.items[self.suggestions.cursor], self._find_mention_at_cursor()
        if suggestion.command:
            self.clear()
            self.post_message(self.CommandRequested(suggestion.command))
        elif self.searched_prompts is not None:
            self.searched_prompts, self._is_typing = None, False
            if suggestion.text:
                self.replace(suggestion.text, (0, 0), self.document.end, maintain_selection_offset=False)
        elif mention:
            row = self.cursor_location[0]
            enters_directory = suggestion.text.endswith("/") and suggestion.text != mention[1]
            self._record_mention(suggestion.text)
            text = suggestion.text + " " * (not enters_directory)
            self.replace(text, (row, mention.start(1)), (row, mention.end()), maintain_selection_offset=False)
        self._suggestion_state = None
        self.refresh_suggestions()

    def set_text(self, text: str) -> None:
        """Replace the text without triggering suggestions, and end any history search."""
        self._is_typing, self.searched_prompts = False, None
        super().set_text(text)

    def on_paste(self) -> None:
        """Discard the mentions that are no longer in the text. This runs before the paste is inserted."""
        self._is_typing, current_mentions = False, set(MENTION_PATTERN.findall(self.text))
        self._typed_mentions = {
            name: files for name, files in self._typed_mentions.items() if name in current_mentions
        }

    def on_mouse_down(self) -> None:
        self._is_typing = False

    def on_text_area_selection_changed(self) -> None:
        self.refresh_suggestions()

    def on_text_area_changed(self) -> None:
        self.refresh_suggestions()

    def on_blur(self) -> None:
        self.dismiss_suggestions()

    async def on_key(self, event: events.Key) -> None:
        """Handle suggestion keys and command keys. Textual passes all other keys on to `Editor.on_key`."""
        self.refresh_suggestions()  # a key event can arrive before the previous key's `Changed` message
        items = self.suggestions.items
        mention = self._find_mention_at_cursor() if items else None
        is_complete = (
            mention and self.searched_prompts is None and items[self.suggestions.cursor].text == mention[1]
        )
        if items and event.key in ("up", "down"):
            self.suggestions.move_cursor(self.suggestions.cursor + (1 if event.key == "down" else -1))
        elif items and (event.key == "tab" or (event.key == "enter" and not is_complete)):
            self.accept_suggestion()
        elif event.key in COMMANDS_BY_EDITING_KEY and not self.is_editing:
            self.post_message(self.CommandRequested(COMMANDS_BY_EDITING_KEY[event.key]))
        else:
            self._is_typing = event.is_printable or event.key == "backspace"
            return
        event.stop()
        event.prevent_default()

    def _find_mention_at_cursor(self) -> re.Match[str] | None:
        """Return the match of the `@` mention that ends at the cursor, or None."""
        row, column = self.cursor_location
        return next(
            (match for match in MENTION_PATTERN.finditer(self.document[row]) if match.end() == column), None
        )

    def _record_mention(self, mention: str) -> MentionedFiles:
        """Resolve `mention`, record it as typed, and return its files."""
        files = self._typed_mentions[mention] = mentions.resolve_mention(mention)
        return files

    def _suggest_files(self, mention: str) -> list[Suggestion]:
        """Record `mention` and return its completions, preceded by a file count for a directory or glob."""
        mentioned, names = self._record_mention(mention), mentions.list_completions(mention)
        items = [
            Suggestion([Span(escape_controls(name), "accent" * name.endswith("/"))], name) for name in names
        ]
        if mention.endswith("/") or "*" in mention:
            count_text = (
                "too many files" if mentioned.exceeds_limit else pluralize(len(mentioned.files), "file")
            )
            return [
                Suggestion([Span(escape_controls(mention)), Span(f"  {count_text}", "dim")], mention),
                *items,
            ]
        return items


def _suggest_commands(text: str, commands: list[TuiCommand]) -> list[Suggestion]:
    """Return the `commands` that match the slash command `text`, best match first.

    The list is empty if `text` starts with a file path.
    """
    if not re.fullmatch(r"/[A-Za-z$ ]*", text) or (
        len(first_word := text.split()[0]) > 1 and os.path.lexists(first_word)
    ):
        return []
    query_words = text[1:].lower().split()

    def match_prefixes(words: str) -> list[bool]:
        """Return, for each query word, whether it is a prefix of a word in `words`."""
        return [any(word.startswith(prefix) for word in words.lower().split()) for prefix in query_words]

    def get_sort_key(command: TuiCommand) -> tuple[bool, ...]:
        names = command.name.replace("_", " "), command.title.lower()
        is_pane_command = bool(command.keys_by_scope) and command.keys_by_scope.keys().isdisjoint(
            {"anywhere", "input"}
        )
        is_exact_match = set(query_words) <= {*names[0].split(), _COMMAND_ALIASES.get(command.name)}
        return (
            not is_exact_match,
            *(not name.startswith(" ".join(query_words)) for name in names),
            is_pane_command,
        )

    items = []
    for command in sorted(commands, key=get_sort_key):
        if all(
            match_prefixes(
                f"{command.title} {command.name.replace('_', ' ')} {_COMMAND_ALIASES.get(command.name, '')}"
            )
        ):
            key = format_key_label(keys) if (keys := command.keys_by_scope.get("anywhere")) else ""
            items.append(Suggestion([Span(command.title), Span(f"  {key}", "key")], command=command.name))
    return items


def _suggest_prompts(prompts: list[str], text: str) -> list[Suggestion]:
    """Return the `prompts` that contain every word of `text`, or one placeholder row if none does."""
    words = text.casefold().split()
    matches = [
        prompt
        for prompt in prompts
        if all(word in prompt[:_MAX_SCANNED_CHARACTERS].casefold() for word in words)
    ]
    placeholder = Suggestion(
        [Span("No earlier prompt matches." if words else "There is no earlier prompt.", "dim")]
    )
    return [Suggestion([Span(truncate_to_line(prompt, 200))], prompt) for prompt in matches] or [placeholder]
