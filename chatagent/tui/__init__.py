"""The terminal user interface (TUI), built on Textual.

`launch` starts `app.ChatApp`, which dispatches input to the handlers in `commands/`. Its base class,
`shell.AppShell`, draws the state that `session.Session` holds. `runner` submits actions to `engine`, which
executes them on a background thread.
"""
