"""Edit, replay and trim in plain LangGraph. chatagent is built on this package, which also runs alone.

Copy the directory anywhere and run `python -m core`. Then read, in this order:

    state.py        the two channels: the full transcript, and the window that the model reads
    reducers.py     trim: the reducer that bounds the window
    time_travel.py  edit, replay and resume: every call that is made on a graph
    __main__.py     a two-node graph that demonstrates all three

A graph's state is a set of *channels*. A *node* is a function that returns writes to them. A channel's
*reducer* merges a write into the channel's value. After each step the state is saved as a *checkpoint*, which
points to its parent, as a git commit does. If a step stops early, because a node fails or calls `interrupt()`
to wait for input, the results of its finished nodes are saved as *pending writes*.
"""
