"""Extraction of a graph's nodes and edges, which a thread stores so that the graph can be drawn."""

from langgraph.graph import END, START
from langgraph.graph.state import CompiledStateGraph

from chatagent.core.time_travel import Graph


def extract_topology(graph: Graph) -> dict[str, list[str]]:
    """Map `START` and each node of `graph` to its possible successors.

    A conditional edge whose router declares no destinations is omitted: it is known only once a run takes it.
    """
    if not isinstance(graph, CompiledStateGraph):
        return {START: list(graph.nodes), **{node: [END] for node in graph.nodes}}
    builder = graph.builder
    edges = sorted(builder.edges)
    edges += [(source, target) for sources, target in sorted(builder.waiting_edges) for source in sources]
    for source, branches in builder.branches.items():
        edges += [(source, target) for branch in branches.values() for target in (branch.ends or {}).values()]
    edges += [(source, target) for source, node in builder.nodes.items() for target in node.ends or ()]
    successors: dict[str, list[str]] = {node: [] for node in (START, *builder.nodes)}
    for source, target in dict.fromkeys(edges):
        successors[source].append(target)
    # As in LangGraph's drawings, a node without an outgoing edge or a router leads to END.
    return {node: targets or [END] * (node not in builder.branches) for node, targets in successors.items()}
