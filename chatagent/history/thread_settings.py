"""A thread's saved settings, their previous values, and the server that the thread is bound to.

A *trial* is the settings of a reply from another model. They apply while the head is on that reply, and are
saved as the thread's settings when the conversation continues from it.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from chatagent.config.settings import THREAD_SETTING_NAMES, Config, Settings, WindowSpec, validate_setting
from chatagent.config.validation import UNSET
from chatagent.errors import ServerChanged
from chatagent.models.servers import describe_server, is_local_address
from chatagent.models.specs import make_spec_absolute
from chatagent.storage.catalog import Catalog
from chatagent.storage.metadata import ThreadMetadata

MAX_PREVIOUS_VALUES = 50


class ThreadSettings:
    """Reads and saves the settings of one thread.

    `trial_key` selects the active trial: None for the head's trial, or "" for no trial.
    """

    def __init__(
        self, catalog: Catalog, thread_id: str, config: Config, trial_key: str | None = None
    ) -> None:
        self._catalog, self._thread_id, self._config, self._trial_key = catalog, thread_id, config, trial_key

    def with_trial(self, trial_key: str) -> ThreadSettings:
        """Return an instance for the same thread in which the trial `trial_key` is active."""
        return ThreadSettings(self._catalog, self._thread_id, self._config, trial_key)

    @property
    def trial_settings(self) -> dict[str, Any]:
        """The stored settings of the active trial, or an empty dict if there is none."""
        return self._get_trial(self._catalog.get_metadata(self._thread_id))

    def load_current(self) -> Settings:
        """Return the effective settings, by precedence: the trial, the thread, and the configuration."""
        stored = self._load_stored()
        values = {name: stored.get(name, getattr(self._config, name)) for name in THREAD_SETTING_NAMES}
        unset_values: dict[str, Any] = {
            name: None for name in values if values[name] == UNSET and name != "system"
        }
        return Settings(**values | unset_values, fallback_model=self._config.fallback_model)

    def validate_overrides(
        self, overrides: Mapping[str, Any], current: Settings | None = None
    ) -> dict[str, Any]:
        """Return `overrides` validated, with any preset expanded, and without the entries that are None.

        `current` is the result of `load_current`, if the caller already has it.

        Raises:
            TypeError: A key is not the name of a thread setting.
            UsageError: A value is invalid, or the preset does not exist.
        """
        if unknown_names := set(overrides) - set(THREAD_SETTING_NAMES):
            raise TypeError(f"Unknown setting {unknown_names.pop()!r}")
        if not overrides:
            return {}
        changes = self._config.expand_preset(current or self.load_current(), overrides)
        values = {name: validate_setting(name, value) for name, value in changes.items()}
        if "model" in values:
            values["model"] = make_spec_absolute(values["model"])
        return {name: UNSET if value is None else value for name, value in values.items()}

    def load_with_overrides(self, overrides: Mapping[str, Any]) -> Settings:
        """Return the effective settings with `overrides` validated and applied. Nothing is saved."""
        current = self.load_current()
        return current.with_options(self.validate_overrides(overrides, current))

    def save_overrides(self, overrides: Mapping[str, Any]) -> None:
        """Save `overrides`, from `validate_overrides`, and the active trial as the thread's settings.

        A replaced model or system prompt is recorded for `list_previous_values`.
        """
        with self._catalog.edit_metadata(self._thread_id) as metadata:
            stored = self.to_stored(overrides)
            old, new = self.with_trial("").load_current(), self.load_current().with_options(overrides)
            for name in ("model", "system"):
                if (old_value := getattr(old, name)) != (new_value := getattr(new, name)):
                    values = dict.fromkeys([old_value, *metadata.previous_settings.pop(name, ())])
                    if previous_values := [value for value in values if value and value != new_value]:
                        metadata.previous_settings[name] = previous_values[:MAX_PREVIOUS_VALUES]
            # Discard all trials, so that moving the head cannot override the chosen model.
            if has_model_override(overrides):
                metadata.trials = {}
            metadata.server = stored.pop("server", metadata.server)
            metadata.settings |= stored
            metadata.head_trial_key = None

    def to_stored(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return the active trial's settings plus `overrides`, in their stored form.

        Overriding the model also selects the server that the model currently resolves to.
        """
        new = self.load_current().with_options(overrides)
        stored = {name: UNSET if (value := getattr(new, name)) is None else value for name in overrides}
        server = "model" in overrides and self._describe_server(overrides["model"])
        return self.trial_settings | stored | ({"server": server} if server else {})

    def list_previous_values(self, name: str) -> list[str]:
        """Return the earlier values of the setting `name`, "model" or "system", newest first."""
        return self._catalog.get_metadata(self._thread_id).previous_settings.get(name, [])

    def check_server(self, spec: str) -> None:
        """Check that the thread may be sent to the server of the model `spec`, and record that server.

        Raises:
            ServerChanged: The recorded provider now has a different address, or the thread would move from a
                local server to a remote server without the user having chosen the model.
        """
        recorded_server, current_server = self._load_stored()["server"], self._describe_server(spec)
        if current_server is None or current_server == recorded_server:
            return
        if recorded_server is not None:
            has_provider_moved = recorded_server["provider"] == current_server["provider"]
            # A different provider means that the default model changed. That is accepted, unless it would
            # send a local thread to a remote server.
            if has_provider_moved or (
                is_local_address(recorded_server["address"])
                and not is_local_address(current_server["address"])
            ):
                raise ServerChanged(
                    f"This thread uses the server {recorded_server['address']}, "
                    f"but {spec} is now at {current_server['address']}. Nothing was sent.",
                    f'To use the new server, select the model again: `model="{spec}"`.',
                )
        with self._catalog.edit_metadata(self._thread_id) as metadata:
            metadata.server = current_server

    def _load_stored(self) -> dict[str, Any]:
        """Return the thread's own settings and "server", overridden by those of the active trial."""
        metadata = self._catalog.get_metadata(self._thread_id)
        return metadata.settings | {"server": metadata.server} | self._get_trial(metadata)

    def _get_trial(self, metadata: ThreadMetadata) -> dict[str, Any]:
        key = metadata.head_trial_key if self._trial_key is None else self._trial_key
        return metadata.trials.get(key or "", {})

    def _describe_server(self, spec: str) -> dict[str, str] | None:
        return describe_server(spec, self._config.providers)


class ActionSettings:
    """The settings for one action: `overrides`, applied to the settings at its starting checkpoint.

    With `as_trial`, the action is a trial if it overrides the model or starts from another trial.

    Attributes:
        thread_settings: The thread's settings at the starting checkpoint.
        overrides: The validated overrides.
        settings: The effective settings.
        trial_settings: The trial's settings in their stored form, or an empty dict if this is not a trial.
        trial_key: A checksum of `trial_settings` that identifies the trial, or "".
    """

    def __init__(
        self, thread_settings: ThreadSettings, overrides: Mapping[str, Any], *, as_trial: bool = False
    ) -> None:
        self.thread_settings, self.overrides = thread_settings, thread_settings.validate_overrides(overrides)
        self.settings = thread_settings.load_current().with_options(self.overrides)
        is_trial = as_trial and (has_model_override(self.overrides) or thread_settings.trial_settings)
        self.trial_settings = thread_settings.to_stored(self.overrides) if is_trial else {}
        self.trial_key = (
            f"{zlib.crc32(json.dumps(self.trial_settings, sort_keys=True).encode()):08x}" if is_trial else ""
        )


def has_model_override(overrides: Mapping[str, Any]) -> bool:
    """Return whether `overrides` selects a model or a preset."""
    return overrides.get("model") is not None or overrides.get("preset") is not None


def apply_recorded_settings(current: Settings, recorded: Mapping[str, Any]) -> Settings:
    """Return `current` with the model, system prompt, window and memory of a past `settings` channel."""
    if "window" not in recorded:
        return current
    window_size, window_step = WindowSpec.from_settings(recorded)
    model, system = recorded.get("model", current.model), recorded.get("system", current.system)
    memory = bool(recorded.get("memory"))
    return replace(
        current,
        model=model,
        system=str(system or ""),
        window=window_size,
        window_step=window_step,
        memory=memory,
    )
