"""Commands that select the model, add a model server, and set model parameters and presets."""

import json
from typing import Any

from chatagent.config.loader import save_setting
from chatagent.config.validation import API_NAMES, UNSET
from chatagent.errors import ChatError, UsageError
from chatagent.models.servers import PROVIDER_TEMPLATES
from chatagent.models.specs import make_spec_absolute
from chatagent.presentation.spans import Line, Span
from chatagent.system.directories import get_config_path
from chatagent.system.editor import split_command
from chatagent.text import truncate_to_line
from chatagent.tui.commands.settings import require_built_in_graph
from chatagent.tui.screens.dialogs import ChoiceDialog
from chatagent.tui.screens.form import FormDialog, FormField
from chatagent.tui.screens.model_picker import ADD_SERVER_CHOICE, ModelPicker
from chatagent.tui.shell import AppShell


async def choose_model(app: AppShell, query: str = "") -> None:
    """Open the model picker, filtered by `query`, and set the thread's model.

    The model also becomes the default if there is no default and no model was passed at startup.
    """
    require_built_in_graph(app)
    session = app.session
    picker = ModelPicker(session.list_recent_models(), session.chat.config.providers, query)
    if (spec := await app.push_screen_wait(picker)) == ADD_SERVER_CHOICE:
        await add_server(app)
    elif spec:
        spec = make_spec_absolute(spec)
        if session.default_model is None and "model" not in session.initial_settings:
            _save_default_model(app, spec)
        _apply_settings(app, model=spec)


def set_default_model(app: AppShell) -> None:
    """Save the thread's model as the default in the config file."""
    if app.session.model is None:
        raise ChatError("No model is selected.", "Press Ctrl+O to select a model.")
    _save_default_model(app, app.session.model)


async def add_server(app: AppShell) -> None:
    """Ask for a server's settings, save them in the config file, and list the server's models."""
    require_built_in_graph(app)
    if app.tour:
        raise ChatError("The tour does not change your config.")
    chats = app.session.chat, app.session.engine.chat
    templates = {**PROVIDER_TEMPLATES, "custom": {"url": ""}}
    options = [
        [[Span(f"{name:<12}", "strong"), Span(table["url"], "dim")]] for name, table in templates.items()
    ]
    if (index := await app.push_screen_wait(ChoiceDialog("Add a server", options))) is None:
        return
    name, table = list(templates.items())[index]
    fields = {
        "name": FormField("Name", name if table["url"] else "", "as in NAME:model"),
        "url": FormField("URL", table["url"], "http://localhost:1234/v1"),
        "api": FormField("API", "", f"{API_NAMES[0]}; or {', '.join(API_NAMES[1:])}"),
        "key_env": FormField("Key variable", table.get("key_env", ""), "environment variable name"),
        "key_command": FormField("Key command", "", "or a command that prints the key"),
    }

    def save_server(texts: dict[str, str]) -> str:
        values: dict[str, Any] = texts | {"key_command": _split_command(texts["key_command"])}
        if values["name"] in chats[0].config.providers:
            raise UsageError(f"A server named {values['name']!r} already exists.", "Choose another name.")
        for chat in chats:
            chat.add_server(**values)
        return texts["name"]

    if server_name := await app.push_screen_wait(FormDialog("Add a server", fields, save_server)):
        app.show_status([Span(f"Saved in {get_config_path()}.", "dim")])
        await choose_model(app, f"{server_name}:")


async def edit_parameters(app: AppShell) -> None:
    """Edit the thread's model parameters in a form, and apply the changed fields."""
    require_built_in_graph(app)
    settings = app.session.effective_settings
    extra_parameters = json.dumps(settings.param, ensure_ascii=False) if settings.param else ""
    fields = {
        "temperature": FormField("Temperature", _format_value(settings.temperature), "model default"),
        "max_tokens": FormField("Max tokens", _format_value(settings.max_tokens), "reply length limit"),
        "reasoning": FormField("Reasoning", _format_value(settings.reasoning), "none, low, medium, high…"),
        "param": FormField("Other (JSON)", extra_parameters, '{"top_p": 0.9, "seed": 7}'),
    }

    def apply_parameters(texts: dict[str, str]) -> None:
        changes: dict[str, Any] = {key: text for key, text in texts.items() if text != fields[key].value}
        if "param" in changes:
            changes["param"] = dict.fromkeys(settings.param) | _parse_json_object(changes["param"])
        _apply_settings(app, **changes)

    await app.push_screen_wait(FormDialog("Model parameters for this thread", fields, apply_parameters))


async def choose_preset(app: AppShell) -> None:
    """List the configured presets, and apply the selected preset to the thread or unset the current one."""
    require_built_in_graph(app)
    if not (presets := app.session.chat.config.presets):
        raise ChatError("There are no presets.", f"Add a [presets.NAME] table to {get_config_path()}.")
    options: list[list[Line]] = [
        [
            [
                Span(f"{truncate_to_line(name):<12} ", "strong"),
                Span(truncate_to_line(", ".join(map(str, table.values())), 200), "dim"),
            ]
        ]
        for name, table in presets.items()
    ]
    if (
        index := await app.push_screen_wait(ChoiceDialog("Presets", [*options, [[Span("none")]]]))
    ) is not None:
        _apply_settings(app, preset=[*presets, UNSET][index])


def _apply_settings(app: AppShell, **settings: Any) -> None:
    """Update the thread's settings, redraw, and warm up the model unless an action is running."""
    session = app.session
    session.update_settings(**settings)
    app.reload_snapshot()
    if not session.action_queue:
        session.engine.start_warm_up(session.history.id, session.overrides)


def _save_default_model(app: AppShell, spec: str) -> None:
    app.session.default_model = spec
    if not app.tour:
        save_setting("model", spec)
        app.session.status_lines = [[Span(f"Saved as the default model in {get_config_path()}.", "dim")]]


def _format_value(value: object) -> str:
    return UNSET if value is None else str(value)


def _parse_json_object(text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text or "{}")}
    except ValueError, TypeError, RecursionError:
        raise UsageError(
            "The other parameters must be a JSON object.", 'For example: {"top_p": 0.9}'
        ) from None


def _split_command(text: str) -> list[str]:
    try:
        return split_command(text)
    except ValueError as error:
        raise UsageError(f"{error} in {text!r}.") from None
