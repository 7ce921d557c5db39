"""Reading a thread as plain records, without LangGraph: snapshots, the tree, diffs and the inspector.

Start with `view.ThreadView`, which reads one thread, and `snapshot.Snapshot`, its state at one checkpoint.
"""
