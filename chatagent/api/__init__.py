"""The Python API: a `Chat` holds threads, a `History` manages one, and a `Thread` also runs its graph."""
