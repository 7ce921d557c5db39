"""Breakpoints: pausing before named nodes, in a graph and in its subgraphs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from langgraph.pregel import Pregel

from chatagent.checkpoint import langgraph_compat
from chatagent.core.time_travel import Graph
from chatagent.errors import UsageError

Breakpoints = list[tuple[Graph, str]]


def collect_node_paths(graph: Graph) -> dict[str, Graph]:
    """Map each node's path, such as `outer > inner`, to the graph or subgraph that contains the node."""
    subgraphs = [
        (path, subgraph)
        for path, subgraph in graph.get_subgraphs(recurse=True)
        if isinstance(subgraph, Pregel)
    ]
    return {
        " > ".join([*filter(None, path.split(langgraph_compat.NAMESPACE_SEPARATOR)), node]): owner
        for path, owner in [("", graph), *subgraphs]
        for node in owner.nodes
        if node != langgraph_compat.START
    }


def resolve_breakpoints(graph: Graph, names: Sequence[str]) -> Breakpoints:
    """Return the containing graph and the node name for each node that `names` selects.

    A full path, such as `search > tools`, selects one node. A name such as `tools` selects the root graph's
    node or, if there is none, the node of that name in every subgraph.

    Raises:
        UsageError: A name matches no node.
    """
    graphs_by_path = collect_node_paths(graph) if names else {}
    breakpoints: Breakpoints = []
    for name in names:
        node_path = " > ".join(part.strip() for part in name.split(">"))
        if not (
            matches := [node_path]
            if node_path in graphs_by_path
            else [path for path in graphs_by_path if path.endswith(f" > {node_path}")]
        ):
            raise UsageError(
                f"The breakpoint {name!r} matches no node.", f"The nodes are {', '.join(graphs_by_path)}."
            )
        breakpoints += [(graphs_by_path[path], path.rpartition(" > ")[2]) for path in matches]
    return breakpoints


@contextmanager
def apply_breakpoints(breakpoints: Breakpoints) -> Iterator[None]:
    """Add `breakpoints` to each graph's declared `interrupt_before` nodes for the duration of the block.

    This mutates the graphs, because LangGraph's `interrupt_before` argument does not apply to subgraphs.
    """
    declared_breakpoints = [(graph, graph.interrupt_before_nodes) for graph, _ in breakpoints]
    for graph, node in breakpoints:
        if graph.interrupt_before_nodes != "*":
            graph.interrupt_before_nodes = [*graph.interrupt_before_nodes, node]
    try:
        yield
    finally:
        for graph, nodes in declared_breakpoints:
            graph.interrupt_before_nodes = nodes
