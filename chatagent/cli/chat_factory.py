"""Turns the parsed options into a config, and opens a `Chat` with it."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from chatagent.api.chat import Chat
from chatagent.cli.arguments import USER_GRAPH_OPTIONS
from chatagent.config.loader import load_config
from chatagent.config.settings import SETTING_SPECS, THREAD_SETTING_NAMES
from chatagent.runtime import langsmith
from chatagent.text import parse_json


class ChatFactory:
    """A factory for `Chat` instances, with the config and the graph options of one command.

    Attributes:
        config: The config file and the environment, overridden by the options that are not saved with a
            thread.
        graph_config: The parsed `runtime_context` and `configurable`, if passed, as keywords of `Chat`.
    """

    def __init__(self, options: Namespace) -> None:
        """Load the config, and disable LangSmith tracing for the process unless the config enables it.

        For the handlers, it sets `options.settings` to the overrides that are saved with a thread, and
        `options.input` to the parsed `--input`.

        Raises:
            UsageError: If a setting or a JSON value is invalid.
        """
        self._values = values = vars(options)
        overrides = {name: values[name] for name in SETTING_SPECS if values.get(name) is not None}
        options.settings = {name: overrides.pop(name) for name in THREAD_SETTING_NAMES if name in overrides}
        self.config = load_config().with_options(overrides)
        self.config.with_options(options.settings)  # rejects an invalid setting before a thread is created
        if not self.config.langsmith:
            langsmith.disable_process_tracing()
        self.graph_config: dict[str, Any] = {
            option.dest: parse_json(values[option.dest], option.flag)
            for option in USER_GRAPH_OPTIONS
            if values.get(option.dest) is not None
        }
        options.input = self.graph_config.pop("input", None)

    @property
    def is_database_missing(self) -> bool:
        """Whether the configured database is a file that is absent or empty."""
        db = self.config.db
        return isinstance(db, Path) and not (db.exists() and db.stat().st_size)

    def open_chat(self, db: Path | str | None = None, *, read_only: bool) -> Chat:
        """Open a `Chat` on `db`, or on the configured database if `db` is None.

        `read_only` applies only to an external store, and `--adopt` overrides it.
        """
        adopt = bool(self._values.get("adopt"))
        return Chat(
            db,
            config=self.config,
            graph=self._values.get("graph"),
            adopt=adopt,
            breakpoints=self._values.get("breakpoints") or (),
            read_only_if_external=read_only and not adopt,
            **self.graph_config,
        )
