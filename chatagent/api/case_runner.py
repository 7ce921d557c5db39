"""Checking a case file against the current code, in an in-memory database."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from chatagent.api.case_replayer import CaseReplayer, ScratchChat
from chatagent.config.settings import THREAD_SETTING_NAMES
from chatagent.debugger.cases.case_file import CASE_FORMAT_VERSION, get_action_name, read_case, serialize_case
from chatagent.debugger.cases.check_result import CheckResult
from chatagent.debugger.cases.difference import CaseDifference, find_first_difference
from chatagent.debugger.cases.normalization import CaseNormalizer
from chatagent.debugger.cases.playback import patch_models, set_placeholder_api_keys
from chatagent.debugger.json_conversion import to_plain_data
from chatagent.debugger.project import read_project
from chatagent.errors import (
    Cancelled,
    ChatError,
    EffectNotAllowed,
    UsageError,
)
from chatagent.history.value_summary import summarize_value
from chatagent.storage.output_file import write_text_atomically
from chatagent.system.secrets import SecretMasker
from chatagent.text import truncate_to_line


def check_case(
    create_chat: Callable[..., ScratchChat],
    path: Path | str,
    graph: Any = None,
    *,
    live: bool = False,
    update: bool = False,
    allow_effects: bool = False,
    ignore: Collection[str] = (),
    **options: Any,
) -> CheckResult:
    """Replay the case at `path` on `graph`, and compare each turn with the recorded one.

    `create_chat` is `Chat`, and receives `options`. A setting in `options` overrides the recorded one.
    The other keywords and the errors are those of `check`, except that a difference is returned in the
    result instead of being raised.
    """
    case, project = read_case(path := Path(path).expanduser()), read_project()
    if graph is None and case.graph is not None:
        if case.graph not in project.graphs:  # a case file must not select the code that runs
            hint = f'Name it: `graph="{truncate_to_line(str(case.graph), 300)}"`'
            raise UsageError(f"{path} was recorded on a graph that is not in ./langgraph.json.", hint)
        graph = case.graph
    case.ignored_channels = sorted(
        {*case.ignored_channels, *([ignore] if isinstance(ignore, str) else ignore)}
    )
    setting_overrides = {
        name: options.pop(name) for name in THREAD_SETTING_NAMES if name in options and name != "model"
    }
    if graph is None:
        has_summary_step = any(
            step["node"] == "summarize" for turn in case.turns for step in turn.get("steps", ())
        )
        # Version 1 of the format does not record the `summary` setting.
        options |= {"summary": True} if has_summary_step and case.version == 1 else {}
        options |= {} if live else {"model": "echo"}
    with ExitStack() as stack:
        if not live:
            stack.enter_context(set_placeholder_api_keys(project.environment))
        chat = stack.enter_context(create_chat(":memory:", graph=graph, **options))
        secret_masker = SecretMasker(
            project.environment, to_plain_data(chat.options.context), to_plain_data(chat.options.configurable)
        )
        replayer = CaseReplayer(chat, case, CaseNormalizer(secret_masker), setting_overrides, allow_effects)
        if not live:
            stack.enter_context(patch_models(replayer.playback))
        result = _replay_and_compare(path, replayer, replay_all_turns=update)
        if update and (result.difference or case.version < CASE_FORMAT_VERSION):
            if replayer.playback.has_missing_reply:
                hint = "Add `live=True` to call the real models."
                raise ChatError(f"{path} was not updated: it has no reply for a new model call.", hint)
            updated_case = replace(case, turns=replayer.turns, id_aliases=replayer.generated_values.aliases)
            write_text_atomically(chat.store, path, serialize_case(updated_case), overwrite=True)
            return result._replace(updated=True)
    return result


def _replay_and_compare(path: Path, replayer: CaseReplayer, replay_all_turns: bool) -> CheckResult:
    """Replay the case's turns, and return the first difference. Stop there unless `replay_all_turns`."""
    case = replayer.case
    result = CheckResult(path, len(case.turns))
    for turn_number, expected in enumerate(case.turns, 1):
        action_name = get_action_name(expected)
        action_summary = f"{action_name} {truncate_to_line(summarize_value(expected[action_name]), 40)}"
        try:
            actual = replayer.replay_turn(expected)
        except Cancelled:
            raise
        except ChatError as error:
            error_class = EffectNotAllowed if isinstance(error, EffectNotAllowed) else ChatError
            raise error_class(
                f"{path}, turn {turn_number} ({action_summary}): {error.cause}", error.hint
            ) from error
        difference = (
            find_first_difference(
                replayer.mask_turn(expected), replayer.mask_turn(actual), case.ignored_channels
            )
            if "state" in expected
            else None
        )
        if not difference and replayer.playback.has_missing_reply:  # the node caught the playback error
            difference = CaseDifference(
                "prompt", "A model was called that the case has no reply for.", "", ""
            )
        if difference and not result.difference:
            result = result._replace(
                difference=difference, turn_number=turn_number, action_summary=action_summary
            )
            if not replay_all_turns:
                break
    return result
