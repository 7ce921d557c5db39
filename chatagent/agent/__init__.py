"""The built-in graph: the design of `chatagent.core`, extended with retrieval, summaries and tools.

Read `chatagent.core` first, and then, in this order:

    state.py            the channels and their reducers
    graph.py            the nodes and edges
    nodes/window.py     the first node of each turn, which trims
    nodes/model.py      the model call
    nodes/tools.py      tool calls, and approval with `interrupt()`
    runtime_context.py  the nodes' dependencies, which are not checkpointed
"""
