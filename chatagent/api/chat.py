"""`Chat`, the entry point of the Python API: a database of threads, and the graph that runs them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

lazy from langchain_core.language_models import BaseChatModel
lazy from langgraph.checkpoint.base import BaseCheckpointSaver

from chatagent.api.history import History
from chatagent.config.loader import load_config, save_setting
from chatagent.config.settings import Config, validate_setting
from chatagent.errors import ChatError
from chatagent.events import Listener, Notice, ignore_event
from chatagent.graph_profile import BUILT_IN_IDENTITY, get_graph_profile
from chatagent.history.snapshot import Snapshot
from chatagent.history.view import ThreadView
from chatagent.models.specs import get_model_name
from chatagent.records import SearchHit, ThreadInfo
from chatagent.runtime import langsmith
from chatagent.storage.catalog import generate_thread_id
from chatagent.storage.factory import create_memory_store, open_store
from chatagent.storage.metadata import ThreadMetadata
from chatagent.text import replace_surrogates, validate_name
lazy from chatagent.api import forget
lazy from chatagent.api.case_runner import check_case
lazy from chatagent.api.thread import Thread
lazy from chatagent.debugger.cases.check_result import CheckResult
lazy from chatagent.debugger.graph_options import GraphOptions
lazy from chatagent.history.later_edits import LaterEdits
lazy from chatagent.history.search import list_earlier_prompts, search_messages
lazy from chatagent.interchange.conversation import ImportResult
lazy from chatagent.interchange.exporters.export import back_up_database, export_threads
lazy from chatagent.interchange.importers.dispatch import import_source
lazy from chatagent.interchange.importers.langgraph_database import copy_thread
lazy from chatagent.models.discovery import fetch_all_listings
lazy from chatagent.runtime.adapters.base import GraphAdapter
lazy from chatagent.runtime.adapters.built_in import BuiltInGraphAdapter
lazy from chatagent.runtime.adapters.user_graph import UserGraphAdapter
lazy from chatagent.runtime.graph_loader import GraphLoader
lazy from chatagent.storage.checkpoint_copy import build_checkpoint_config, copy_checkpoint
lazy from chatagent.storage.erasure.plan import ErasurePlan, TextLocation
lazy from chatagent.storage.protocols import WritableStore

_MAX_THREADS_FOR_RECENT_MODELS = 30
_MAX_THREADS_FOR_PROMPT_HISTORY = 200


class Chat:
    """A database of threads, and the graph that runs them. Use it as a context manager, or call `close`.

    LangGraph is not imported until the graph is needed, so reading through a `History` never loads it. Any
    method may raise `StorageError` if the database cannot be read or written.

    Args:
        db: A SQLite file, ":memory:" or a postgresql:// URL. The default is the `db` setting.
        model: A model spec such as "provider:name", or a LangChain chat model. A thread's saved `model`
            setting takes precedence.
        graph: A user graph to run instead of the built-in graph: a `StateGraph`, a compiled graph, an
            entrypoint, a factory, "FILE.py:NAME", "MODULE:NAME", or a name in ./langgraph.json.
        adopt: Allow actions on threads that a different graph wrote.
        runtime_context: The user graph's `runtime.context`: an instance of its schema, or a dict of fields.
        configurable: Entries for the `configurable` section of the graph's config.
        breakpoints: The nodes before which a run pauses, each as "node" or "outer > inner".
        checkpointer: A `PostgresSaver` whose database is used instead of `db`.
        read_only_if_external: Open a PostgreSQL database read-only if only other programs have written it.
        config: The configuration to use instead of loading the config file and the environment.
        **options: Any setting in docs/configuration.md. These override the configuration.

    Attributes:
        config: The effective configuration.
        options: The runtime context, `configurable` values and breakpoints for later actions.
        graph_name: The graph's reference, "your graph" for an object, or "" for the built-in graph.
        profile: The graph's capabilities.
        store: The open database.

    Raises:
        UsageError: A setting or `configurable` is invalid.
        StorageError: The database cannot be opened.
    """

    def __init__(
        self,
        db: Path | str | None = None,
        *,
        model: str | BaseChatModel | None = None,
        graph: Any = None,
        adopt: bool = False,
        runtime_context: Any = None,
        configurable: Mapping[str, Any] | None = None,
        breakpoints: Sequence[str] = (),
        checkpointer: BaseCheckpointSaver[Any] | None = None,
        read_only_if_external: bool = False,
        config: Config | None = None,
        **options: Any,
    ) -> None:
        self._injected_model = None if isinstance(model, str) else model
        self._graph_source, self._adopt = graph, adopt
        self.options = GraphOptions(
            runtime_context, {} if configurable is None else configurable, list(breakpoints)
        )
        model_spec = model if isinstance(model, str) else None
        self.config = (config or load_config()).with_options({"db": db, "model": model_spec, **options})
        if self._injected_model:
            self.config = replace(
                self.config, model=None, fallback_model=get_model_name(self._injected_model)
            )
        self.graph_name = (
            BUILT_IN_IDENTITY if graph is None else graph if isinstance(graph, str) else "your graph"
        )
        self.profile = get_graph_profile(self.graph_name)
        location = self.config.db if checkpointer is None else checkpointer
        self.store = open_store(
            location, for_user_graph=graph is not None, read_only_if_external=read_only_if_external
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the graph's resources, send any buffered LangSmith traces, and close the database."""
        if "adapter" in vars(self):
            self.adapter.close()
            if self.config.langsmith:
                langsmith.flush_traces()
        self.store.close()

    @property
    def injected_model_name(self) -> str | None:
        """The name of the chat model object that was passed as `model`, or None if none was."""
        return get_model_name(self._injected_model) if self._injected_model else None

    @cached_property
    def adapter(self) -> GraphAdapter:
        """The graph's adapter. The first access loads the graph, and raises `ChatError` if that fails."""
        if self._graph_source is None:
            return BuiltInGraphAdapter(self.store, self.config, self._injected_model, self.options)
        return UserGraphAdapter(self.store, self._graph_loader, self.options)

    @cached_property
    def _graph_loader(self) -> GraphLoader:
        """The user graph's loader. It outlives a failed load, so that it still watches the graph's files."""
        return GraphLoader(self._graph_source)

    def reload_graph(self) -> bool:
        """Load the user graph if it is not loaded, or if its files or `configurable` have changed.

        Returns:
            Whether the graph was loaded by this call.

        Raises:
            ChatError: The graph cannot be loaded. The previously loaded graph stays in use.
        """
        if "adapter" in vars(self):
            return self.adapter.reload_graph()
        return self._graph_loader.has_changed() and bool(self.adapter)

    def check(self, path: Path | str, **modes: Any) -> CheckResult:
        """Replay a recorded case on the loaded graph in an in-memory database, and compare each turn.

        Args:
            path: A case file that `History.record` wrote.
            **modes: `live`, `update`, `allow_effects` and `ignore`, as for `chatagent.check`.

        Returns:
            The result, with the first difference if there is one. A difference raises no exception.

        Raises:
            EffectNotAllowed: The case would repeat an effect, and `allow_effects` is not set.
            ChatError: The file is invalid, or a recorded action cannot be repeated.
        """
        graph = self.adapter.original_graph
        graph_options = {"runtime_context": self.options.context, "configurable": self.options.configurable}
        return check_case(
            Chat, path, graph, config=self.config, model=self._injected_model, **graph_options, **modes
        )

    def set_context_size(self, tokens: int | None) -> None:
        """Set the `context` setting for threads that are opened later, and close the current adapter.

        Args:
            tokens: The model's context size, or None to use the size that is known for the model.

        Raises:
            UsageError: `tokens` is out of range.
        """
        self.config = replace(
            self.config, context=None if tokens is None else validate_setting("context", tokens)
        )
        if adapter := vars(self).pop("adapter", None):
            adapter.close()

    def thread(self, name: str | None = None, listener: Listener = ignore_event) -> Thread:
        """Return a thread on which to run the graph, creating the thread if it does not exist.

        Args:
            name: The thread's ID, name or title. If it is None, the thread is new and unnamed.
            listener: Called with each event of the thread's actions.

        Raises:
            ChatError: `name` is invalid or matches several threads, or the graph cannot be loaded.
        """
        return self.open_thread(self.resolve_thread_id(name, create=True), listener)

    def open_thread(self, thread_id: str, listener: Listener = ignore_event) -> Thread:
        """Return a `Thread` by its ID, with no lookup: the thread need not be stored yet.

        Args:
            thread_id: The thread's ID.
            listener: Called with the events of the thread's actions.

        Raises:
            ChatError: The graph cannot be loaded.
        """
        return Thread(self._create_view(thread_id), self.adapter, listener, self._adopt)

    @contextmanager
    def unsaved(self, thread_id: str | None = None, at: str = "@") -> Iterator[tuple[Chat, str]]:
        """Open an in-memory copy of this chat with one thread, which is discarded after the `with` block.

        Args:
            thread_id: The thread whose state is copied. If it is None, the thread is new.
            at: The checkpoint of that thread to copy.

        Yields:
            The in-memory `Chat`, and the ID of its thread.

        Raises:
            ChatError: `at` matches no single checkpoint.
        """
        memory_chat = copy(self)
        for cached_attribute in ("adapter", "_search_view_cache"):
            vars(memory_chat).pop(cached_attribute, None)
        memory_chat.store = create_memory_store(self.store, for_user_graph=self._graph_source is not None)
        with memory_chat:
            if thread_id:
                _copy_state(self._create_view(thread_id), at, memory_chat.store)
            yield memory_chat, thread_id or generate_thread_id()

    def history(self, name: str | None = None, listener: Listener = ignore_event) -> History:
        """Return an existing thread, for the operations that do not run the graph.

        Args:
            name: The thread's ID, name or title. The default is the most recently used thread.
            listener: Called with the notices and progress events of the operations.

        Raises:
            ChatError: No thread matches, or several do.
        """
        return self.open_history(self.resolve_thread_id(name), listener)

    def open_history(self, thread_id: str, listener: Listener = ignore_event) -> History:
        """Return a `History` by its ID, with no lookup. The parameters are those of `open_thread`."""

        def switch_with_edits(checkpoint: str, edits: LaterEdits) -> Snapshot:
            return self.open_thread(thread_id, listener).switch_with_edits(checkpoint, edits)

        return History(self._create_view(thread_id), switch_with_edits, listener)

    def resolve_thread_id(self, name: str | None, *, create: bool = False) -> str:
        """Return the ID of the thread that `name` identifies.

        Args:
            name: The thread's ID, name or title. None means the most recently used thread or, with `create`,
                a new ID.
            create: Create a thread called `name` if none matches.

        Raises:
            ChatError: Several threads match, none does and `create` is not set, or a new name is invalid.
        """
        catalog = self.store.catalog
        if name is None:
            if thread_id := generate_thread_id() if create else catalog.get_last_used_id():
                return thread_id
            raise ChatError("There are no threads yet.", "Start one: chatagent send hello")
        if thread_id := catalog.find_thread_id(replace_surrogates(name).strip() or "\n"):
            return thread_id
        if create:
            return catalog.create_thread(validate_name(name))
        raise ChatError(f"There is no thread {name!r}.", "`threads` lists them.")

    def threads(self, tag: str | None = None) -> list[ThreadInfo]:
        """Return a summary of each thread, or of each that has `tag`, most recently updated first."""
        thread_infos = [info for info in self.store.catalog.list_threads() if tag is None or tag in info.tags]
        # The catalog has no message count for a thread that another program wrote.
        message_counts = (
            self.store.get_message_counts() if any(not info.message_count for info in thread_infos) else {}
        )

        def count_messages(thread_id: str) -> int:
            return message_counts.get(thread_id) or len(self._create_view(thread_id).load_snapshot().messages)

        return [
            info if info.message_count else replace(info, message_count=count_messages(info.id))
            for info in thread_infos
        ]

    def models(self, listener: Listener = ignore_event) -> list[str]:
        """Query the configured servers, and return the models that they offer as "provider:name".

        Args:
            listener: Called with a `Notice` for each server that cannot be queried. That server's cached
                listing is used, if it has one.
        """
        listings = fetch_all_listings(self.config.providers)
        for listing in listings:
            if listing.error:
                cache_note = " Its cached model list is used." * bool(listing.specs)
                listener(Notice(f"{listing.server.name}: {listing.error}{cache_note}"))
        return [spec for listing in listings for spec in listing.specs]

    def recent_models(self) -> list[str]:
        """Return the specs of the models that recent threads have used, most recent thread first."""
        catalog = self.store.catalog
        recent_metadata = (
            catalog.get_metadata(info.id) for info in catalog.list_threads(_MAX_THREADS_FOR_RECENT_MODELS)
        )
        specs: list[str | None] = []
        for metadata in recent_metadata:
            trial_specs = (trial.get("model") for trial in reversed(metadata.trials.values()))
            specs += [
                metadata.settings.get("model"),
                *trial_specs,
                *metadata.previous_settings.get("model", ()),
            ]
        return list(dict.fromkeys(filter(None, specs)))

    def add_server(self, name: str, **table: Any) -> None:
        """Write a `[providers.NAME]` table to the config file. The server's models are usable immediately.

        Args:
            name: The provider's name, which is the prefix of its model specs.
            **table: `url`, and optionally `api` and either `key_env` or `key_command` (see docs/models.md).
                Empty values are omitted.

        Raises:
            ChatError: `name` or `table` is invalid, or the config file cannot be updated.
        """
        providers = validate_setting(
            "providers", {name: {key: value for key, value in table.items() if value}}
        )
        save_setting(name, providers[name], "providers")
        self.config.providers.update(providers)

    def search(self, query: str, limit: int = 50, listener: Listener = ignore_event) -> list[SearchHit]:
        """Return the messages that contain every word of `query`, on any branch of any thread, newest first.

        Args:
            query: The words to search for.
            limit: The maximum number of hits.
            listener: Called with progress events while the search index is updated.
        """
        return search_messages(
            self.store, self._search_view_cache, replace_surrogates(query), limit, listener
        )

    def earlier_prompts(self, first: str | None = None) -> list[str]:
        """Return the distinct texts of recent prompts, thread by thread and newest first.

        Args:
            first: The ID of a thread whose prompts precede those of the other threads.
        """
        recent_ids = (info.id for info in self.store.catalog.list_threads(_MAX_THREADS_FOR_PROMPT_HISTORY))
        return list_earlier_prompts(map(self._create_view, dict.fromkeys(filter(None, [first, *recent_ids]))))

    def import_from(self, source: Path | str, listener: Listener = ignore_event) -> ImportResult:
        """Import every conversation in `source`, whose format is detected from its content.

        Args:
            source: A ChatGPT, Claude, OpenAI or chatagent export, or a LangGraph database.
            listener: Called with progress events.

        Returns:
            The imported threads, and the conversations that were unchanged or skipped.

        Raises:
            ChatError: `source` cannot be read, is the open database, or has no importable conversation.
        """
        return import_source(self.store, str(source), listener)

    def copy_thread(self, source: Path | str, thread_id: str, listener: Listener = ignore_event) -> str:
        """Import one thread from another LangGraph database, and return its ID in this database.

        Args:
            source: A SQLite file or a postgresql:// URL.
            thread_id: The thread's ID in `source`.
            listener: Called with progress events.

        Raises:
            ChatError: `source` cannot be read, is the open database, or has no such thread.
        """
        return copy_thread(str(source), thread_id, self.store, listener)

    def export(
        self,
        destination: Path | str | None,
        format: str,
        threads: Sequence[str] | None = None,
        overwrite: bool = False,
    ) -> None:
        """Export threads to a file, to a LangGraph database or to standard output.

        Args:
            destination: The output file, or None or "-" for standard output. The "langgraph" format requires
                a file or a postgresql:// URL.
            format: "markdown", "json", "openai" or "langgraph".
            threads: The IDs, names or titles of the threads. The default is all threads.
            overwrite: Replace the file if it exists.

        Raises:
            UsageError: `format` is unknown, or is "langgraph" with standard output.
            ChatError: A thread is not found, or the file exists without `overwrite` or cannot be written.
        """
        thread_ids = (
            [info.id for info in self.threads()] if threads is None else map(self.resolve_thread_id, threads)
        )
        export_threads(self.store, list(map(self._create_view, thread_ids)), destination, format, overwrite)

    def forget_text(self, text: str, *, only: ErasurePlan | None = None) -> list[TextLocation]:
        """Irreversibly redact every occurrence of `text` in every thread, without asking for confirmation.

        Args:
            text: The exact text to redact.
            only: The result of `plan_to_forget_text` that the user confirmed. A larger erasure is refused.

        Returns:
            The locations that contained the text.

        Raises:
            UsageError: `text` is blank or too long.
            ChatError: The text has appeared in a location that the plan lacks. Nothing is erased.
        """
        return forget.forget_text(self.store, text, only)

    def plan_to_forget_text(self, text: str) -> ErasurePlan:
        """Return the plan of `forget_text(text)` without changing anything. Its `places` would be redacted.

        Raises:
            UsageError: `text` is blank or too long.
        """
        return forget.plan_forget_text(self.store, text)

    def backup(self, destination: Path | str, overwrite: bool = False) -> None:
        """Write a complete and consistent copy of the database, even while other processes write to it.

        Args:
            destination: The output file.
            overwrite: Replace the file if it exists.

        Raises:
            StorageError: The database is damaged.
            ChatError: The file cannot be written, exists without `overwrite`, or would be replaced by a
                database that has no threads.
        """
        back_up_database(self.store, destination, overwrite)

    @cached_property
    def _search_view_cache(self) -> Callable[[str], ThreadView]:
        """A cached `_create_view`, because incremental search reads the same threads at each keystroke."""
        return lru_cache(maxsize=64)(self._create_view)

    def _create_view(self, thread_id: str) -> ThreadView:
        return ThreadView(self.store, thread_id, self.config, self.graph_name)


def _copy_state(view: ThreadView, reference: str, store: WritableStore) -> None:
    """Copy the checkpoint `reference` and the thread's metadata to `store`.

    Ancestors are copied only if they are needed to rebuild a DeltaChannel or to resume an edited step.
    """
    steps = []
    for step in view.iter_ancestry(view.resolve_reference(reference)):
        steps.append(step)
        if not (step.delta_channels or step.continued_checkpoint_id or step.message_count is None):
            break
    for step in reversed(steps):
        if saved := view.store.verbatim_saver.get_tuple(build_checkpoint_config(view.id, step.id)):
            copy_checkpoint(saved, store.verbatim_saver)
    metadata = view.metadata
    if steps and steps[0].id != view.head:
        metadata.head_trial_key = steps[0].trial_key or None
    if metadata != ThreadMetadata():
        store.catalog.save_metadata(view.id, metadata)
