"""The subset of a thread's metadata that is exported and imported."""

from collections.abc import Mapping
from typing import Any

from chatagent.config.settings import THREAD_SETTING_NAMES, validate_setting
from chatagent.storage.left_out_versions import LeftOutVersions
from chatagent.storage.metadata import ThreadMetadata
from chatagent.text import validate_name


def select_portable_metadata(metadata: ThreadMetadata) -> ThreadMetadata:
    """Return a validated copy of `metadata` with only the fields that an export includes.

    The `model`, `param` and `preset` settings are excluded, so that an imported file cannot choose the server
    that a thread is sent to.

    Raises:
        UsageError: A setting or a tag is invalid.
    """

    def to_string_dict(mapping: Mapping[Any, Any]) -> dict[str, str]:
        return {str(key): str(value) for key, value in mapping.items()}

    setting_names = [name for name in THREAD_SETTING_NAMES if name not in ("model", "param", "preset")]
    system_prompts = [
        validate_setting("system", text) for text in metadata.previous_settings.get("system") or ()
    ]
    return ThreadMetadata(
        settings={
            name: validate_setting(name, metadata.settings[name])
            for name in setting_names
            if name in metadata.settings
        },
        previous_settings={"system": system_prompts} if system_prompts else {},
        cost=metadata.cost if isinstance(metadata.cost, float) else None,
        tags=list(map(validate_name, metadata.tags)),
        branch_names=to_string_dict(metadata.branch_names),
        left_out=LeftOutVersions(metadata.left_out).statuses,
        pruned_suffixes=list(map(str, metadata.pruned_suffixes)),
        graph_identity=metadata.graph_identity if isinstance(metadata.graph_identity, str) else None,
        reducers=to_string_dict(metadata.reducers),
    )
