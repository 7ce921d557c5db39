"""The built-in graph's nodes, and their helpers.

A node is a function `(state, runtime) -> writes`. It returns a dict with only the channels that it changes,
and each channel's reducer merges the write. A node never mutates `state`, whose values checkpoints share. It
reads its dependencies from `runtime.context`.
"""
