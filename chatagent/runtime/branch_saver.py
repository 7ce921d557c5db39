"""The checkpointer of one run. It presents one branch to the graph as if it were the entire thread.

LangGraph resumes only a thread's latest checkpoint, which it takes to be the one with the greatest ID. With
this saver the latest checkpoint is the branch's tip, regardless of other branches and of the system clock.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, CheckpointTuple, empty_checkpoint

from chatagent.checkpoint import langgraph_compat
from chatagent.checkpoint.async_methods import AsyncSaverMixin
from chatagent.debugger.tracer import Tracer
from chatagent.runtime.subgraph_replay import STABLE_NAMESPACE_KEY, copy_into_namespace
from chatagent.storage.checkpoint_copy import build_checkpoint_config


class CheckpointHooks(Protocol):
    """The callbacks that `BranchSaver.put` calls for each checkpoint of the root graph."""

    def build_metadata(self, checkpoint: Checkpoint, metadata: Any) -> dict[str, Any]:
        """Return the entries to add to the `metadata` that LangGraph passed with `checkpoint`."""

    def before_commit(self, checkpoint: Checkpoint) -> None:
        """Store related data, in the transaction that stores `checkpoint`."""

    def after_commit(self, checkpoint: Checkpoint) -> None:
        """Handle the commit of `checkpoint`, which is now the run's current one."""


class StepContinuation(NamedTuple):
    """The data needed to resume a pending step after the user has edited the state.

    Attributes:
        checkpoint_id: The checkpoint at which the step began. The IDs of the step's tasks derive from it.
        step: The step number of that checkpoint.
        apply_edits: Applies the message edits to the copies of the transcript in a value, such as the state
            of a subgraph.
        overwritten_channels: For each channel that the user set, the ID of the checkpoint that set it, and
            the new value.
    """

    checkpoint_id: str
    step: int
    apply_edits: Callable[[Any], Any]
    overwritten_channels: dict[str, tuple[str, Any]]


class BranchSaver(AsyncSaverMixin):
    """Wraps the checkpointer `inner`, and reports the run's current checkpoint as the thread's latest.

    Each write is made in a transaction from `open_transaction`. `tracer` is None if the graph is not traced.

    Attributes:
        checkpoint_id: The run's current checkpoint, or None in a new thread.
        is_at_tip: False if the next write forks from the current checkpoint.
    """

    def __init__(
        self,
        inner: BaseCheckpointSaver[Any],
        open_transaction: Callable[[], AbstractContextManager[Any]],
        hooks: CheckpointHooks,
        tracer: Tracer | None,
    ) -> None:
        super().__init__(serde=inner.serde)
        self.inner, self._open_transaction, self._hooks = inner, open_transaction, hooks
        self.checkpoint_id: str | None = None
        self.is_at_tip = True
        self._continuation: StepContinuation | None = None
        self._edited_checkpoint_id = ""
        self._tracer = tracer
        self._subgraph_seeds: dict[str, CheckpointTuple] = {}  # by stable namespace

    def move_to(self, checkpoint_id: str | None, *, is_tip: bool) -> None:
        """Present `checkpoint_id` as the run's position. Unless `is_tip`, the next write forks."""
        self.checkpoint_id, self.is_at_tip = checkpoint_id, is_tip

    def seed_subgraphs(self, checkpoints_by_stable_namespace: Mapping[str, CheckpointTuple]) -> None:
        """Start each listed subgraph from a copy of its checkpoint when the run reaches that subgraph."""
        self._subgraph_seeds = dict(checkpoints_by_stable_namespace)

    @contextmanager
    def continue_step(self, continuation: StepContinuation | None) -> Iterator[None]:
        """Present the tip under the ID of `continuation`, if there is one, during the `with` block.

        LangGraph then derives the step's original task IDs, and so finds its finished tasks and subgraphs.
        """
        self._continuation, self._edited_checkpoint_id = continuation, self.checkpoint_id or ""
        try:
            yield
        finally:
            self._continuation = None

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """Return the checkpoint that `config` names, or the run's current one if it names none."""
        configurable = config["configurable"]
        if configurable.get("checkpoint_ns"):
            return self._get_subgraph_tuple(config)
        if configurable.get("checkpoint_id"):
            return self._apply_edits(self.inner.get_tuple(config))
        if self.checkpoint_id is None:
            return None
        if not self.is_at_tip:
            # LangGraph only checks that the latest checkpoint differs from the requested one, and then forks.
            return CheckpointTuple(config, empty_checkpoint(), {})
        saved = self._apply_edits(
            self.inner.get_tuple(build_checkpoint_config(configurable["thread_id"], self.checkpoint_id))
        )
        if saved and self._continuation and self.checkpoint_id == self._edited_checkpoint_id:
            saved.checkpoint["id"], saved.metadata["step"] = (
                self._continuation.checkpoint_id,
                self._continuation.step,
            )
        return saved

    def put(
        self, config: RunnableConfig, checkpoint: Checkpoint, metadata: Any, new_versions: Any
    ) -> RunnableConfig:
        """Store `checkpoint`. For the root graph, call the hooks and make it the current checkpoint."""
        configurable = config["configurable"]
        # Pass only the checkpoint's location: a saver stores the rest of `configurable` as metadata,
        # including any API keys.
        config = build_checkpoint_config(
            configurable["thread_id"],
            configurable.get("checkpoint_id"),
            namespace := configurable["checkpoint_ns"],
        )
        if namespace:
            parents = {
                parent_namespace: self._resolve_stored_id(parent_id)
                for parent_namespace, parent_id in metadata["parents"].items()
            }
            namespace_metadata = (
                {STABLE_NAMESPACE_KEY: self._tracer.get_stable_namespace(namespace)} if self._tracer else {}
            )
            self._trace_subgraph_checkpoint(namespace, checkpoint)
            with self._open_transaction():
                return self.inner.put(
                    config, checkpoint, metadata | namespace_metadata | {"parents": parents}, new_versions
                )
        run_metadata = self._hooks.build_metadata(checkpoint, metadata)
        with self._open_transaction():
            saved_config = self.inner.put(config, checkpoint, metadata | run_metadata, new_versions)
            self._hooks.before_commit(checkpoint)
        self.checkpoint_id, self.is_at_tip = checkpoint["id"], True
        self._hooks.after_commit(checkpoint)
        return saved_config

    def put_writes(self, config: RunnableConfig, writes: Any, task_id: str, task_path: str = "") -> None:
        """Store a task's pending writes, and the trace events that were recorded since the last flush."""
        configurable = config["configurable"]
        stored_config = build_checkpoint_config(
            configurable["thread_id"],
            self._resolve_stored_id(configurable["checkpoint_id"]),
            configurable["checkpoint_ns"],
        )
        with self._open_transaction():
            self.inner.put_writes(
                stored_config, langgraph_compat.drop_failed_writes(writes), task_id, task_path
            )
            # After the writes, so that the messages to which the trace refers are already stored.
            self.flush_trace(
                build_checkpoint_config(configurable["thread_id"], self.checkpoint_id)
                if configurable["checkpoint_ns"]
                else stored_config
            )

    def flush_trace(self, config: RunnableConfig) -> None:
        """Store the tracer's buffered events as pending writes of the checkpoint that `config` names."""
        if rows := self._tracer and self._tracer.drain_rows():
            with self._open_transaction():
                for task_id, writes in rows:
                    self.inner.put_writes(config, writes, task_id, task_id)

    def get_delta_channel_history(self, *, config: RunnableConfig, channels: Any) -> Any:
        """Return the history of the delta `channels`, with a continued step's edits applied in a subgraph."""
        history = self.inner.get_delta_channel_history(config=config, channels=channels)
        in_subgraph = config["configurable"].get("checkpoint_ns")
        return (
            self._continuation.apply_edits(dict(history)) if self._continuation and in_subgraph else history
        )

    def with_allowlist(self, extra_allowlist: Any) -> BranchSaver:
        return self  # `inner` already has the allowlist, and a copy would not track `checkpoint_id`

    def get_next_version(self, current: Any, channel: None) -> Any:
        return self.inner.get_next_version(current, channel)

    def list(self, config: RunnableConfig | None, **filters: Any) -> Iterator[CheckpointTuple]:
        return self.inner.list(config, **filters)

    async def _run_in_thread(self, function: Callable[[], Any]) -> Any:
        # Block chatagent's private event loop, so that a cancellation never leaves a write in progress.
        return function()

    def _get_subgraph_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """Return a subgraph's checkpoint with the user's edits applied, after storing any seed for it."""
        namespace = config["configurable"]["checkpoint_ns"]
        if seed := self._tracer and self._subgraph_seeds.pop(
            self._tracer.get_stable_namespace(namespace), None
        ):
            with self._open_transaction():
                copy_into_namespace(self.inner, seed, config)
        if saved := self._apply_edits(self.inner.get_tuple(config)):
            self._trace_subgraph_checkpoint(namespace, saved.checkpoint)
            overwrites = self._continuation.overwritten_channels.items() if self._continuation else ()
            for channel, (overwrite_checkpoint_id, value) in overwrites:
                # A later checkpoint has already received the value, and may have changed it.
                if saved.checkpoint["id"] < overwrite_checkpoint_id:
                    saved.checkpoint["channel_values"][channel] = value
        return saved

    def _trace_subgraph_checkpoint(self, namespace: str, checkpoint: Checkpoint) -> None:
        if self._tracer:
            self._tracer.checkpoint_ids[namespace] = checkpoint["id"]
            self._tracer.pending_nodes[namespace] = langgraph_compat.infer_next_nodes(
                checkpoint["channel_values"]
            )

    def _resolve_stored_id(self, checkpoint_id: str) -> str:
        """Return the stored ID of the checkpoint that `continue_step` presents as `checkpoint_id`."""
        is_alias = self._continuation and checkpoint_id == self._continuation.checkpoint_id
        return self._edited_checkpoint_id if is_alias else checkpoint_id

    def _apply_edits(self, saved: CheckpointTuple | None) -> CheckpointTuple | None:
        if saved is None or self._continuation is None:
            return saved
        saved.checkpoint["channel_values"] = self._continuation.apply_edits(
            saved.checkpoint["channel_values"]
        )
        return saved._replace(pending_writes=self._continuation.apply_edits(saved.pending_writes))
