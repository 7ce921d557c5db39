"""A thread's checkpoint tree, and its layout as timeline rows."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from chatagent.checkpoint.langgraph_compat import START
from chatagent.records import MAX_COMPARED_MODELS, Step

_MAX_SIBLINGS_PER_SIDE = MAX_COMPARED_MODELS - 1


class TimelineRow(NamedTuple):
    """One row of the timeline.

    Attributes:
        lanes: The box-drawing prefix that shows the branches to the left of the row's marker.
        steps: The steps of one turn, or a single step.
        siblings: The nearest rows with the same parent checkpoint: the older rows and then the newer rows,
            nearest first in each group.
    """

    lanes: str
    steps: list[Step]
    siblings: Sequence[TimelineRow] = ()


class CheckpointTree:
    """An in-memory tree of a thread's checkpoints. `steps` maps each ID to its step, in write order."""

    def __init__(self) -> None:
        self.steps: dict[str, Step] = {}
        self._children: dict[str | None, list[Step]] = defaultdict(list)
        self._rows_cache: tuple[object, list[TimelineRow]] = None, []
        self._has_grown = self._has_branched = False  # since the cached rows were laid out

    def add_step(self, step: Step) -> None:
        """Add `step`, deriving a missing node name or action from its parent. Add parents before children."""
        if parent := self.steps.get(step.parent or ""):
            if step.source == "loop" and not step.node:
                node = "+".join(dict.fromkeys(parent.next))
                step = step._replace(node=node, is_node_output=step.is_node_output and node != START)
            if not step.action_id:
                step = step._replace(action=parent.action, action_id=parent.action_id)
        if step.id not in self.steps:
            self._children[step.parent].append(step)
        if rows := self._rows_cache[1]:
            newest_id = next(reversed(self.steps))
            ends_last_row = self._has_grown or rows[-1].steps[-1].id == newest_id
            self._has_branched |= not (step.parent == newest_id and ends_last_row)
            self._has_grown = True
        self.steps[step.id] = step

    def get_children(self, checkpoint_id: str) -> list[Step]:
        """Return the children of `checkpoint_id`, oldest first."""
        return self._children.get(checkpoint_id, [])

    def is_first_child(self, step: Step) -> bool:
        """Return whether `step` is the oldest child of its parent."""
        return step.parent is not None and self.get_children(step.parent)[0].id == step.id

    def list_tips(self) -> list[Step]:
        """Return the steps that have no children, oldest first."""
        return [step for step in self.steps.values() if step.id not in self._children]

    def get_path(self, checkpoint_id: str | None, ancestor_id: str = "") -> list[Step]:
        """Return the steps from the root, or from after `ancestor_id`, through `checkpoint_id`."""
        path = []
        while checkpoint_id != ancestor_id and (step := self.steps.get(checkpoint_id or "")):
            path.append(step)
            checkpoint_id = step.parent
        return path[::-1]

    def collect_descendants(self, checkpoint_id: str) -> set[str]:
        """Return `checkpoint_id` and the IDs of all its descendants."""
        descendant_ids, frontier = set(), [checkpoint_id]
        while frontier:
            descendant_ids.add(current_id := frontier.pop())
            frontier += [child.id for child in self.get_children(current_id)]
        return descendant_ids

    def select_steps_covering_messages(self, checkpoint_ids: Collection[str]) -> list[Step]:
        """Return the subset of `checkpoint_ids` that must be read to find all their messages, as steps.

        A stock saver stores the entire transcript in every checkpoint, so a checkpoint is skipped if a child
        in `checkpoint_ids` only appends to it.
        """

        def is_covered_by_child(step: Step, child: Step) -> bool:
            appends = child.source == "loop" or child.has_raw_input or child.action in ("send", "import")
            return (
                appends
                and child.id in checkpoint_ids
                and (child.message_count or 0) >= (step.message_count or 0)
            )

        steps = (step for step in self.steps.values() if step.id in checkpoint_ids)
        return [
            step
            for step in steps
            if step.messages_reference
            or not any(is_covered_by_child(step, child) for child in self.get_children(step.id))
        ]

    def follow_first_children(self, checkpoint_id: str) -> str:
        """Return the ID of the tip that is reached from `checkpoint_id` by following each oldest child."""
        while children := self.get_children(checkpoint_id):
            checkpoint_id = children[0].id
        return checkpoint_id

    def list_rows(self, *, by_turn: bool = True, stop_at: str | None = None) -> list[TimelineRow]:
        """Lay out the tree as rows, oldest first.

        At a fork, the branch with the newest checkpoint stays in the parent's lane, and the other branches
        are indented before it.

        Args:
            by_turn: Whether a row is a turn. Otherwise each step has its own row.
            stop_at: The ID of a checkpoint, usually the head, that ends a row even in the middle of a turn.
        """
        layout_options = by_turn, stop_at if self.get_children(stop_at or "") else None
        cached_options, rows = self._rows_cache
        if (
            layout_options != cached_options
            or self._has_branched
            or not rows
            or (rows[-1].siblings and self._has_grown)
        ):
            roots = [step for step in self.steps.values() if step.parent not in self.steps]
            rows = self._lay_out_rows(roots, self._index_newest_descendants(), *layout_options)
        elif self._has_grown:  # steps were only appended after the last row, which is the common case
            rows = rows[:-1] + self._lay_out_rows(rows[-1].steps[:1], {}, *layout_options)
        self._rows_cache, self._has_grown, self._has_branched = (layout_options, rows), False, False
        return rows

    def _lay_out_rows(
        self, roots: list[Step], newest_indexes: dict[str | None, int], by_turn: bool, stop_at: str | None
    ) -> list[TimelineRow]:
        """Return the rows for the subtrees of `roots`, in depth-first order."""

        def list_row_steps(step: Step) -> list[Step]:
            return list(self._iter_turn_steps(step, stop_at)) if by_turn else [step]

        rows: list[TimelineRow] = []
        stack = [(root, "", "") for root in reversed(roots)]
        while stack:
            step, first_lanes, lanes = stack.pop()
            steps = list_row_steps(step)
            rows.append(
                TimelineRow(
                    first_lanes,
                    steps,
                    [
                        TimelineRow("", list_row_steps(sibling))
                        for sibling in self._list_nearest_siblings(step)
                    ],
                )
            )
            children = self.get_children(steps[-1].id)
            if len(children) == 1:
                stack.append((children[0], lanes, lanes))
            elif children:
                *older_children, newest_child = sorted(children, key=lambda child: newest_indexes[child.id])
                stack.append((newest_child, lanes, lanes))
                stack += [(child, lanes + "├─", lanes + "│ ") for child in reversed(older_children)]
        return rows

    def _list_nearest_siblings(self, step: Step) -> list[Step]:
        if len(siblings := self.get_children(step.parent or "")) < 2:
            return []
        index = next(sibling_index for sibling_index, sibling in enumerate(siblings) if sibling.id == step.id)
        return [
            *reversed(siblings[max(0, index - _MAX_SIBLINGS_PER_SIDE) : index]),
            *siblings[index + 1 : index + 1 + _MAX_SIBLINGS_PER_SIDE],
        ]

    def _iter_turn_steps(self, step: Step, stop_at: str | None) -> Iterator[Step]:
        """Yield `step` and the following steps of its turn, up to a fork or `stop_at`."""
        yield step
        while step.id != stop_at and len(children := self.get_children(step.id)) == 1:
            child = children[0]
            # An incomplete reply is written by `update_state`, but belongs to the same action and turn.
            if child.source != "loop" and (child.action_id != step.action_id or child.starts_turn):
                return
            yield (step := child)

    def _index_newest_descendants(self) -> dict[str | None, int]:
        """Map each checkpoint ID to the write-order index of the newest checkpoint in its subtree."""
        newest_indexes: dict[str | None, int] = {}
        for index, step in reversed(list(enumerate(self.steps.values()))):
            newest_indexes.setdefault(step.parent, newest_indexes.setdefault(step.id, index))
        return newest_indexes
