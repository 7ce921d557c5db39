"""The pane that shows the diagram of a user graph."""

from collections.abc import Sequence

from textual.strip import Strip

from chatagent.presentation.debugger import build_turn_diagram
from chatagent.presentation.graph_diagram import DiagramNode
from chatagent.tui.keymap import build_bindings
from chatagent.tui.session import Session
from chatagent.tui.widgets.virtual_list import VirtualList


class GraphPane(VirtualList):
    """The graph's diagram, with one block per node and the current turn's path highlighted."""

    BINDINGS = build_bindings("graph")
    highlights_cursor = False

    def __init__(self) -> None:
        super().__init__(id="graph")
        self._drawn_nodes: list[DiagramNode] = []

    @property
    def selected_node(self) -> str | None:
        """The name of the node under the cursor, or None if there is no diagram."""
        return self._drawn_nodes[self.cursor].name if self._drawn_nodes else None

    def show_graph(self, session: Session) -> None:
        """Redraw the diagram. Unless the pane has the focus, select the first running or pending node."""
        view, snapshot, outline = session.history.view, session.snapshot, session.engine.outline
        topology = outline.topology if outline else view.metadata.topology
        running_paths = (
            session.running_nodes if session.running_action and session.running_action.is_streaming else None
        )
        self._drawn_nodes = (
            build_turn_diagram(view, snapshot, topology, running_paths, session.graph_options.breakpoints)
            if topology
            else []
        )
        self.styles.height = max(1, 2 * len(self._drawn_nodes) - 1)
        self.reset_blocks(len(self._drawn_nodes))
        active_nodes = [node_path[0] for node_path in running_paths] if running_paths else snapshot.next
        active_indexes = [index for index, node in enumerate(self._drawn_nodes) if node.name in active_nodes]
        if active_indexes and not self.has_focus:
            self.move_cursor(active_indexes[0])

    def render_block(self, index: int, width: int) -> Sequence[Strip]:
        return list(map(self.palette.to_strip, self._drawn_nodes[index].lines))

    def has_cursor_marker(self, index: int, line_index: int) -> bool:
        return line_index == 0
