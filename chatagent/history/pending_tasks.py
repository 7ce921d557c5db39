"""Reading the progress of a checkpoint's pending step: its unfinished nodes, interrupts and trace."""

from chatagent.checkpoint import langgraph_compat
from chatagent.history.interrupts import PendingInterrupt
from chatagent.history.trace import TaskAttempt, TraceEvent, load_trace_events
from chatagent.records import Step
from chatagent.storage.reader import CheckpointReader


def load_pending_tasks(
    reader: CheckpointReader, step: Step
) -> tuple[tuple[str, ...], list[PendingInterrupt]]:
    """Return the unfinished nodes and the pending interrupts at `step`, derived from its pending writes."""
    writes = reader.load_writes(step.id)
    finished_task_ids = {
        write.task_id for write in writes if write.channel not in langgraph_compat.CONTROL_CHANNELS
    }
    error_sequence_numbers = {
        write.task_id: write.sequence_number for write in writes if write.channel == langgraph_compat.ERROR
    }
    if (finished_task_ids or error_sequence_numbers) and not reader.is_tip(step.id):
        # A run from a checkpoint that is not a tip repeats every task.
        finished_task_ids, error_sequence_numbers = set(), {}
    interrupt_writes = [
        write
        for write in writes
        # A task that failed after its interrupt must have been resumed.
        if write.channel == langgraph_compat.INTERRUPT
        and write.task_id not in finished_task_ids
        and write.sequence_number > error_sequence_numbers.get(write.task_id, 0)
    ]
    if interrupt_writes and step.is_traced and reader.is_tip(step.id):
        # LangGraph retains a subgraph's answered interrupt if the subgraph then stops at a breakpoint.
        latest_attempts = {
            event.fields["task"]: event
            for event in load_pending_trace_events(reader, step)
            if isinstance(event, TaskAttempt)
        }
        resumed_task_ids = {
            task_id for task_id, attempt in latest_attempts.items() if attempt.fields.get("at_breakpoint")
        }
        interrupt_writes = [write for write in interrupt_writes if write.task_id not in resumed_task_ids]
    # Deduplicate by ID: a `@task` and its caller both store the task's interrupt.
    interrupts = {
        interrupt["id"]: interrupt
        for write in interrupt_writes
        for interrupt in reader.resolve_references(write.value)
    }
    pending_nodes = tuple(
        node
        for node, task_id in zip(step.next, step.task_ids, strict=False)
        if task_id not in finished_task_ids
    )
    pending_interrupts = [
        PendingInterrupt(interrupt_id, interrupt["value"], interrupt.get("response_schema"))
        for interrupt_id, interrupt in interrupts.items()
    ]
    return pending_nodes or step.next, pending_interrupts


def load_pending_trace_events(reader: CheckpointReader, step: Step | None) -> list[TraceEvent]:
    """Return the trace events of the step that is pending at `step`, oldest first.

    If the state was edited in the middle of the step, the events from before each edit are included.
    """
    events: list[TraceEvent] = []
    step = step if step and step.is_traced and step.next else None
    while step:
        events[:0] = load_trace_events(reader, step)
        step = reader.load_step(step.parent or "") if step.continued_checkpoint_id else None
    return events
