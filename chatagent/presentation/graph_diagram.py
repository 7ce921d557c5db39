"""Renders a graph as a text diagram with the nodes in one column.

An edge to the next node is drawn straight down. Every other edge is routed through a lane, which is a column
to the left of the nodes.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from chatagent.checkpoint.langgraph_compat import START
from chatagent.presentation.spans import Line, Span
from chatagent.records import Step
from chatagent.text import escape_controls

END = "__end__"
AdjacencyMap = Mapping[str, Sequence[str]]
Edge = tuple[str, str]
_DISPLAY_NAMES = {START: "START", END: "END"}
_GLYPHS = {  # keyed by the compass directions in which lines leave the cell
    "ns": "│", "ew": "─", "es": "╭", "en": "╰", "nw": "╯", "ens": "├", "nsw": "┤", "esw": "┬", "enw": "┴",
    "ensw": "┼", "w": "▶",
}  # fmt: skip
_DIRECTIONS_BY_OFFSET = {(1, 0): ("s", "n"), (-1, 0): ("n", "s"), (0, 1): ("e", "w"), (0, -1): ("w", "e")}
_MAX_SPACED_LANES = 5  # with more lanes, there is no blank column between them


class ExecutionPath(NamedTuple):
    """The nodes and edges that one turn traversed, with the number of visits to each node."""

    visit_counts: Counter[str]
    edges: set[Edge]


class NodeStatuses(NamedTuple):
    """The nodes that the diagram marks as running, pending, failed or having a breakpoint."""

    running: Collection[tuple[str, ...]] = ()  # node paths, from the outermost node into its subgraphs
    pending: Collection[str] = ()
    failed: Collection[str] = ()
    breakpoints: Collection[str] = ()


class DiagramNode(NamedTuple):
    """A node's name and its lines in the diagram: its label, then the edges below it."""

    name: str
    lines: list[Line]


def compute_execution_path(topology: AdjacencyMap, steps: Sequence[Step]) -> ExecutionPath:
    """Infer the nodes and edges that a turn traversed from the pending nodes of its consecutive `steps`."""
    path = ExecutionPath(Counter([START] * bool(steps)), set())
    for previous_step, step in pairwise(steps):
        if step.source != "loop":
            continue
        path.visit_counts.update(node for node in previous_step.next if node != START)
        for target in step.next or (END,):
            # A join node's sources may have run in earlier steps, and a `Command` can jump without an edge.
            sources = [node for node in previous_step.next if target in topology.get(node, ())]
            sources = sources or [
                node for node in path.visit_counts if target in topology.get(node, ()) and target != END
            ]
            path.edges.update((source, target) for source in sources or previous_step.next[:1])
        path.visit_counts.update([END] * (not step.next))
    return path


def render_diagram(topology: AdjacencyMap, path: ExecutionPath, statuses: NodeStatuses) -> list[DiagramNode]:
    """Return the diagram's nodes from top to bottom, with `path` highlighted and `statuses` marked.

    Edges of `path` that `topology` does not declare are drawn too.
    """
    declared_edges = [(source, target) for source in topology for target in topology[source]]
    edges = [*declared_edges, *sorted(path.edges.difference(declared_edges))]
    nodes = _sort_topologically(topology, edges)
    row_by_node = {node: 2 * index for index, node in enumerate(nodes)}  # odd rows hold the outgoing edges
    # If the graph has changed since the turn, `topology` may lack a node of `path`.
    canvas = _EdgeCanvas(row_by_node, [edge for edge in edges if row_by_node.keys() >= set(edge)], path.edges)
    return [
        DiagramNode(
            node,
            [[*canvas.render_row(row, canvas.node_column), *_render_node_label(node, path, statuses)]]
            + [canvas.render_row(row + 1, canvas.node_column + 1)] * (node != nodes[-1]),
        )
        for node, row in row_by_node.items()
    ]


def _sort_topologically(topology: AdjacencyMap, edges: Sequence[Edge]) -> list[str]:
    """Return the nodes in reverse postorder, which is topological except for cycles.

    START is first. Nodes that are unreachable from START come last, followed by END.
    """
    successors: dict[str, list[str]] = defaultdict(list)
    for source, target in edges:
        successors[source].append(target)
    postorder: list[str] = []
    visited, stack = {START, END}, [START]
    while stack:
        if (
            successor := next((node for node in reversed(successors[stack[-1]]) if node not in visited), None)
        ) is None:
            postorder.append(stack.pop())
        else:
            visited.add(successor)
            stack.append(successor)
    return [*reversed(postorder), *(node for node in topology if node not in visited), END]


def _render_node_label(node: str, path: ExecutionPath, statuses: NodeStatuses) -> Line:
    """Return the node's status marker, name, breakpoint marker, visit count and running subgraph node."""
    running_paths = [node_path for node_path in statuses.running if node_path[0] == node]
    if running_paths:
        marker, style = "◉", "warning"
    elif node in statuses.failed:
        marker, style = "✗", "removed"
    elif node in statuses.pending:
        marker, style = "◎", "warning"
    else:
        marker, style = ("●", "accent") if path.visit_counts[node] else ("○", "dim")
    line = [Span(f"{marker} {escape_controls(_DISPLAY_NAMES.get(node, node))}", style)]
    line += [Span(" ◆", "removed")] * (node in statuses.breakpoints)
    line += [Span(f" ×{path.visit_counts[node]}", "dim")] * (path.visit_counts[node] > 1)
    subgraph_path = max(running_paths, key=len, default=())[1:]
    return line + [Span(f" > {escape_controls(' > '.join(subgraph_path))}", "dim")] * bool(subgraph_path)


class _EdgeCanvas:
    """A grid of (row, column) cells that holds the diagram's edges as box-drawing characters.

    Edges share a stretch of a lane only if they have the same target, so each line leads to one arrow.
    """

    def __init__(
        self, rows: Mapping[str, int], edges: Sequence[Edge], traversed_edges: Collection[Edge]
    ) -> None:
        """Draw `edges` between the nodes at `rows`, and highlight `traversed_edges`."""
        self._cells: dict[tuple[int, int], set[str]] = defaultdict(set)
        self._highlighted_cells: set[tuple[int, int]] = set()
        self._junctions: set[tuple[int, int]] = set()
        lane_edges = [(source, target) for source, target in edges if rows[target] != rows[source] + 2]
        lane_by_target = _assign_lanes(rows, lane_edges)
        lane_count = max(lane_by_target.values(), default=-1) + 1
        lane_spacing = 2 if lane_count <= _MAX_SPACED_LANES else 1
        self.node_column = (lane_count - 1) * lane_spacing + 3 if lane_count else 0
        for edge in edges:
            start_row, end_row = rows[edge[0]] + 1, rows[edge[1]]
            self._cells[start_row, self.node_column].add("n")
            if edge in lane_edges:
                lane_column = (lane_count - 1 - lane_by_target[edge[1]]) * lane_spacing
                self._junctions |= {
                    (start_row, lane_column),
                    (end_row, lane_column),
                    (start_row, self.node_column),
                }
                self._draw_polyline(
                    [
                        (start_row, self.node_column),
                        (start_row, lane_column),
                        (end_row, lane_column),
                        (end_row, self.node_column - 1),
                    ],
                    edge in traversed_edges,
                )
            else:
                self._junctions.add((start_row, self.node_column))
                self._draw_polyline(
                    [(start_row, self.node_column), (end_row, self.node_column)], edge in traversed_edges
                )

    def render_row(self, row: int, width: int) -> Line:
        """Return the first `width` cells of `row`, one span each."""
        cells = [(row, column) for column in range(width)]
        return [
            Span(self._get_glyph(cell), "accent" if cell in self._highlighted_cells else "dim")
            for cell in cells
        ]

    def _get_glyph(self, cell: tuple[int, int]) -> str:
        """Return the cell's character. Where edges cross without joining, only the vertical one is drawn."""
        directions = "".join(sorted(self._cells.get(cell, ())))
        return "│" if directions == "ensw" and cell not in self._junctions else _GLYPHS.get(directions, " ")

    def _draw_polyline(self, corners: Sequence[tuple[int, int]], is_traversed: bool) -> None:
        for (row, column), end in pairwise(corners):
            row_step, column_step = (end[0] > row) - (end[0] < row), (end[1] > column) - (end[1] < column)
            exit_direction, entry_direction = _DIRECTIONS_BY_OFFSET[row_step, column_step]
            while (cell := (row, column)) != end:
                row, column = row + row_step, column + column_step
                self._cells[cell].add(exit_direction)
                self._cells[row, column].add(entry_direction)
                self._highlighted_cells |= {cell, (row, column)} if is_traversed else set()


def _assign_lanes(rows: Mapping[str, int], edges: Sequence[Edge]) -> dict[str, int]:
    """Map each target node of `edges` to a lane index. Lane 0 is nearest the nodes; short spans go first."""
    endpoint_rows: dict[str, list[int]] = defaultdict(list)
    for source, target in edges:
        endpoint_rows[target] += [rows[source] + 1, rows[target]]
    row_spans = {
        target: set(range(min(endpoints), max(endpoints) + 1)) for target, endpoints in endpoint_rows.items()
    }
    occupied_rows: dict[int, set[int]] = defaultdict(set)
    lane_by_target = {}
    for target in sorted(row_spans, key=lambda target: len(row_spans[target])):
        lane_by_target[target] = next(
            lane for lane in range(len(row_spans)) if occupied_rows[lane].isdisjoint(row_spans[target])
        )
        occupied_rows[lane_by_target[target]] |= row_spans[target]
    return lane_by_target
