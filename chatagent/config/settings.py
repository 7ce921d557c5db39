"""The declaration of every setting, shared by the config file, flags, dialogs and stored threads."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from chatagent.config.validation import (
    UNSET,
    SettingSpec,
    make_count_validator,
    make_optional,
    make_pattern_validator,
    validate_boolean,
    validate_database,
    validate_directory,
    validate_mcp_servers,
    validate_model,
    validate_parameters,
    validate_presets,
    validate_providers,
    validate_temperature,
    validate_text,
    validate_text_list,
    validate_url,
    validate_value,
)
from chatagent.errors import UsageError
from chatagent.system.directories import get_config_path, get_user_directories

DEFAULT_WINDOW = 200
SHORT_WINDOW = 40  # the default for `build_graph` and the local model, whose prompt processing is slow
MIN_STEPPED_WINDOW = 20  # below this size, the default `window_step` is 1
MAX_WINDOW = 1_000_000


def _declare_setting(default: Any, *spec_arguments: Any) -> Any:
    """Return a dataclass field with a `SettingSpec` in its metadata. A callable `default` is a factory."""
    make_default = default if callable(default) else lambda: default
    return field(default_factory=make_default, metadata={"option": SettingSpec(*spec_arguments)})


_BOOLEAN = "true or false", validate_boolean, ""
_MESSAGE_COUNT = (
    f"an integer from 1 to {MAX_WINDOW:,}",
    make_optional(make_count_validator(MAX_WINDOW)),
    "N",
)
_DIRECTORY = "an existing directory", validate_directory, "DIR"


class WindowSpec(NamedTuple):
    """The window's limits, as passed to `last_n_messages`.

    Attributes:
        n: The maximum number of messages.
        step: How many messages are dropped at once when there are more than `n`.
    """

    n: int
    step: int

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Read the limits from the state's `settings` channel. A missing or invalid value becomes 1."""
        n, step = settings.get("window"), settings.get("window_step")
        return cls(*(value if isinstance(value, int) and value > 0 else 1 for value in (n, step)))

    def is_larger_than(self, other: WindowSpec) -> bool:
        """Return whether these limits keep more than `other`: a larger `n`, or else a smaller `step`."""
        return self.n > other.n or (self.n == other.n and self.step < other.step)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings that are stored with each thread. Each field's declaration includes its help text."""

    model: str | None = _declare_setting(
        None, "a name such as local or openai:NAME", validate_model,
        "SPEC", "local, local:NAME, local:FILE.gguf, echo or provider:name",
    )  # fmt: skip
    window: int | None = _declare_setting(
        None,
        *_MESSAGE_COUNT,
        f"send at most the last N messages (default: {DEFAULT_WINDOW}; {SHORT_WINDOW} on local)",
    )
    window_step: int | None = _declare_setting(
        None,
        *_MESSAGE_COUNT,
        f"messages to drop from a full window at once (default: half, or 1 if under {MIN_STEPPED_WINDOW})",
    )
    memory: bool = _declare_setting(
        False, *_BOOLEAN, "recall trimmed messages that are relevant to the prompt"
    )
    summary: bool = _declare_setting(False, *_BOOLEAN, "keep a running summary of the trimmed messages")
    system: str = _declare_setting("", "text", validate_text, "TEXT", "the system prompt")
    temperature: float | None = _declare_setting(
        None,
        "a number such as 0.7, or default",
        make_optional(validate_temperature),
        "X",
        "the sampling temperature",
    )
    max_tokens: int | None = _declare_setting(
        None,
        "a number of tokens, or default",
        make_optional(make_count_validator(10**9)),
        "N",
        "the maximum length of a reply, in tokens",
    )
    reasoning: str | None = _declare_setting(
        None, "none, minimal, low, medium, high, xhigh, max or default",
        make_optional(make_pattern_validator("none|minimal|low|medium|high|xhigh|max")),
        "LEVEL", "the reasoning effort",
    )  # fmt: skip
    param: Mapping[str, Any] = _declare_setting(
        dict, """KEY=JSON, as in top_p=0.9 or 'stop=["END"]'; in the file, a table""", validate_parameters,
        "KEY=JSON", "an extra request parameter; null removes it",
    )  # fmt: skip
    preset: str | None = _declare_setting(
        None,
        "a preset's name",
        lambda value: validate_text(value) or None,
        "NAME",
        "apply a preset from the config file",
    )
    fallback_model: str = "local"  # not a setting: the model that is used if `model` is None

    @property
    def is_local(self) -> bool:
        """Whether the effective model is the embedded local model."""
        return (self.model or self.fallback_model).partition(":")[0] == "local"

    @property
    def window_spec(self) -> WindowSpec:
        """The effective window limits, with defaults applied."""
        n = self.window or (SHORT_WINDOW if self.is_local else DEFAULT_WINDOW)
        return WindowSpec(n, min(n, self.window_step or (n // 2 if n >= MIN_STEPPED_WINDOW else 1)))

    def to_dict(self) -> dict[str, Any]:
        """Return the thread settings by name, with the effective `window` and `window_step`."""
        values = {name: getattr(self, name) for name in THREAD_SETTING_NAMES}
        return values | {"window": self.window_spec.n, "window_step": self.window_spec.step}

    def with_options(self, options: Mapping[str, Any], origin: str = "") -> Self:
        """Return a copy with `options` validated and applied.

        Args:
            options: Raw values by setting name. None leaves a setting unchanged. `param` is merged with the
                current parameters, and a None value in it removes that parameter.
            origin: The source of `options` for error messages, such as " in config.toml".

        Raises:
            UsageError: A setting is unknown or invalid.
        """
        overrides = {
            name: validate_setting(name, value, origin)
            for name, value in options.items()
            if value is not None
        }
        if "param" in overrides:
            overrides["param"] = {
                key: value for key, value in {**self.param, **overrides["param"]}.items() if value is not None
            }
        return replace(self, **overrides)


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """The full configuration: defaults for the thread settings, and the settings that no thread can store."""

    db: Path | str = _declare_setting(
        lambda: get_user_directories().user_data_path / "chat.db",
        "a path or a postgresql:// URL", validate_database,
        "PATH", "the database: a file or a postgresql:// URL (default: in the user data directory)",
    )  # fmt: skip
    context: int | None = _declare_setting(
        None, "a number of tokens", make_count_validator(10**9),
        "TOKENS", "the model's context size, if it cannot be detected",
    )  # fmt: skip
    # None enables tools, except for models that are too small to use them well.
    tools: bool | None = _declare_setting(None, *_BOOLEAN, "offer the model tools")
    workspace: Path | None = _declare_setting(
        None, *_DIRECTORY, "let the agent list, read and write files in DIR"
    )
    docs: Path | None = _declare_setting(
        None, *_DIRECTORY, "retrieve from the Markdown, text and PDF files in DIR"
    )
    recall: bool = _declare_setting(False, *_BOOLEAN, "retrieve from earlier conversations")
    web: str | None = _declare_setting(
        None, "an http(s) URL", validate_url, "URL", "retrieve from this SearXNG server"
    )
    langsmith: bool = _declare_setting(False, *_BOOLEAN, "send each turn to LangSmith, as a trace")
    allow: tuple[str, ...] = _declare_setting((), "a list of tool names", validate_text_list)
    mcp: Mapping[str, Any] = _declare_setting(
        dict, "tables that each have a `command` or a `url`", validate_mcp_servers
    )
    providers: dict[str, dict[str, Any]] = _declare_setting(
        dict, "tables such as [providers.NAME]", validate_providers
    )
    presets: Mapping[str, Mapping[str, Any]] = _declare_setting(
        dict, "tables such as [presets.NAME]", lambda value: validate_presets(value, _PRESET_SETTING_SPECS)
    )
    theme: str | None = _declare_setting(None, "a theme's name", validate_text)
    show_timeline: bool | None = _declare_setting(None, *_BOOLEAN)  # None: depends on the terminal's width
    show_threads: bool | None = _declare_setting(None, *_BOOLEAN)

    def with_options(self, options: Mapping[str, Any], origin: str = "") -> Self:
        """Return a copy as `Settings.with_options` does, and also apply the preset that `options` names."""
        config = super().with_options(options, origin)
        if not options.get("preset"):
            return config
        return Settings.with_options(config, config.expand_preset(self, options), origin)

    def expand_preset(self, current: Settings, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return `options` with the `preset` option expanded into that preset's settings.

        In increasing precedence, the result contains the defaults that revert the preset of `current` (except
        its `model`), the settings of the new preset, and the values in `options` other than None.

        Raises:
            UsageError: The preset does not exist, or `preset` or `param` is invalid.
        """
        overrides = {name: value for name, value in options.items() if value is not None}
        if "preset" not in overrides:
            return overrides
        if (name := validate_setting("preset", overrides["preset"])) and name not in self.presets:
            known_hint = f"Known: {', '.join(self.presets)}." if self.presets else ""
            raise UsageError(
                f"There is no preset {name!r}.", known_hint or f"Add [presets.{name}] to {get_config_path()}."
            )
        old_preset, new_preset = (
            self.presets.get(preset_name or "", {}) for preset_name in (current.preset, name)
        )
        defaults = Settings() if current.preset == self.preset else self
        reverted = {key: getattr(defaults, key) for key in old_preset.keys() - {"model", "param"}}
        changes = {
            key: UNSET if value is None else value
            for key, value in {**reverted, **new_preset, **overrides}.items()
        }
        parameters = dict.fromkeys(old_preset.get("param", ())) | new_preset.get("param", {})
        return changes | {"param": parameters | validate_setting("param", overrides.get("param", {}))}


SETTING_SPECS: dict[str, SettingSpec] = {
    setting.name: setting.metadata["option"] for setting in fields(Config) if setting.metadata
}
THREAD_SETTING_NAMES = tuple(setting.name for setting in fields(Settings) if setting.name in SETTING_SPECS)
_PRESET_SETTING_SPECS: dict[str, SettingSpec] = {
    name: SETTING_SPECS[name] for name in THREAD_SETTING_NAMES if name != "preset"
}


def validate_setting(name: str, value: Any, origin: str = "") -> Any:
    """Validate and convert the raw `value` of the setting `name`.

    Raises:
        UsageError: `name` is unknown or `value` is invalid. The message includes `origin`, such as " in
            config.toml".
    """
    if name not in SETTING_SPECS:
        raise UsageError(f"Unknown setting `{name}`{origin}.", f"Known: {', '.join(SETTING_SPECS)}.")
    try:
        # Never echo a `providers` or `mcp` value, which may contain an API key.
        return validate_value(
            f"`{name}`", SETTING_SPECS[name], value, show_value=name not in ("providers", "mcp")
        )
    except UsageError as error:
        raise UsageError(error.cause.replace("` ", f"`{origin} ", 1), error.hint) from None
