"""The form for a user graph's input, context and `configurable`, generated from the graph's schemas."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from chatagent.debugger.graph_options import GraphOutline, SchemaField, validate_configurable
from chatagent.errors import ChatError, UsageError
from chatagent.system.secrets import is_secret_name
from chatagent.text import parse_json
from chatagent.tui.screens.form import FormDialog, FormField
from chatagent.tui.session import Session
from chatagent.tui.shell import AppShell


class MissingGraphValuesError(ChatError):
    """A required input or context value is missing. It is raised before the action saves anything."""


class _GraphValues(NamedTuple):
    """The parsed values of the form."""

    input: dict[str, Any]
    context: dict[str, Any]
    configurable: dict[str, Any]


def require_outline(session: Session) -> GraphOutline:
    """Return the user graph's outline, or raise `ChatError` if the graph is loading or failed to load."""
    if session.engine.outline is None:
        raise session.engine.load_error or ChatError("The graph is still loading.", "Try again in a moment.")
    return session.engine.outline


def check_required_values(session: Session, known_values: Mapping[str, Any] | None) -> None:
    """Raise `MissingGraphValuesError` if a required context or input field has no value.

    `known_values` holds the new turn's input and the current state. With None, only the context is checked.
    """
    outline = require_outline(session)
    missing_names = [
        field.name
        for field in outline.context_fields
        if field.required and session.graph_options.context is None
    ]
    if known_values is not None:
        missing_names += [
            field.name
            for field in _list_extra_input_fields(outline)
            if field.required and field.name not in known_values
        ]
    if missing_names:
        raise MissingGraphValuesError(f"The graph needs {', '.join(f'`{name}`' for name in missing_names)}.")


def build_graph_input(
    outline: GraphOutline, text: str, form_values: dict[str, Any], has_filled_form: bool
) -> Any:
    """Build the input for a graph that takes no messages.

    If `has_filled_form`, the input comes from `form_values`. Otherwise `text` is the input's only value, or a
    JSON object that is merged over `form_values`.

    Raises:
        MissingGraphValuesError: `text` is neither, so the form is needed.
        UsageError: `text` is malformed JSON.
    """
    takes_one_value = [field.name for field in outline.input_fields] == [""]
    if has_filled_form:
        return form_values[""] if takes_one_value else form_values
    if takes_one_value and text.strip():
        return _parse_value(text, outline.input_fields[0])
    if text.lstrip().startswith("{"):
        return form_values | parse_json(text, "The input")
    raise MissingGraphValuesError("The graph needs input values.")


async def prompt_for_values(
    app: AppShell, title: str, include_input: bool = True, initial_text: str = ""
) -> bool:
    """Show the form, store its values in the session, and return whether the user submitted it.

    Without `include_input`, the form has only the context fields and `configurable`. `initial_text` prefills
    the first input field that takes text.
    """
    session = app.session
    outline, options = require_outline(session), session.graph_options
    input_fields, context = _list_extra_input_fields(outline) if include_input else [], options.context or {}
    first_text_field = next((field.name for field in input_fields if field.is_text), None)
    initial_values = session.graph_input | (
        {first_text_field: initial_text} if initial_text and first_text_field is not None else {}
    )
    fields = {
        f"input {field.name}": _create_form_field(field.name or "input", field, initial_values)
        for field in input_fields
    }
    # A context object that was passed through the Python API is not editable.
    if isinstance(context, Mapping):
        fields |= {
            f"context {field.name}": _create_form_field(f"context.{field.name}", field, context)
            for field in outline.context_fields
        }
    configurable_json = json.dumps(options.configurable, ensure_ascii=False, default=str) * bool(
        options.configurable
    )
    has_secret = any(map(is_secret_name, options.configurable))
    fields["configurable"] = FormField(
        "configurable", configurable_json, "a JSON object; optional", has_secret
    )

    def parse_values(texts: dict[str, str]) -> _GraphValues:
        configurable = parse_json(texts["configurable"] or "{}", "configurable")
        validate_configurable(configurable)
        known_values = session.snapshot.state
        return _GraphValues(
            _parse_fields("input", input_fields, texts, known_values),
            _parse_fields("context", outline.context_fields, texts, {}),
            configurable,
        )

    if (values := await app.push_screen_wait(FormDialog(title, fields, parse_values))) is None:
        return False
    session.graph_input = values.input if include_input else session.graph_input
    options.configurable = values.configurable
    options.context = values.context or None if isinstance(context, Mapping) else context
    return True


def _list_extra_input_fields(outline: GraphOutline) -> list[SchemaField]:
    """Return the input schema's fields other than `messages`."""
    return [field for field in outline.input_fields if field.name != "messages"]


def _create_form_field(label: str, field: SchemaField, values: Mapping[str, Any]) -> FormField:
    value = values.get(field.name, "")
    is_plain = isinstance(value, str) and (field.is_text or not value)
    text = value if is_plain else json.dumps(value, ensure_ascii=False, default=str)
    hint = field.type + ", as JSON" * (not field.is_text) + "; required" * field.required
    return FormField(label, text, hint, is_secret_name(field.name))


def _parse_fields(
    section: str, fields: list[SchemaField], texts: Mapping[str, str], known_values: Mapping[str, Any]
) -> dict[str, Any]:
    """Parse the non-empty texts of `section`. Raise `UsageError` if a required field has no value."""
    values = {}
    for field in fields:
        if text := texts.get(f"{section} {field.name}"):
            values[field.name] = _parse_value(text, field)
        elif text == "" and field.required and field.name not in known_values:
            raise UsageError(f"{field.name or 'The input'} is required.")
    return values


def _parse_value(text: str, field: SchemaField) -> Any:
    """Parse `text` as JSON, unless `field` takes text.

    Invalid JSON is returned as a string, unless it starts with `{` or `[`, which raises `UsageError`.
    """
    try:
        return text if field.is_text else parse_json(text, field.name or "The input")
    except UsageError:
        if text.lstrip().startswith(("{", "[")):
            raise
        return text
