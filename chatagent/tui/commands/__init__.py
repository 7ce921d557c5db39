"""The handlers of the commands that `keymap.py` declares.

Each handler takes the `AppShell`, and is async if it waits for a dialog or a worker thread. A handler reports
a failure by raising `ChatError`, which `AppShell.start_command` displays in the status lines.
"""
