"""The handlers of the CLI's commands, which `command_table` declares.

A handler receives the command's `Resource` and the parsed options, and returns the exit code, or None for 0.
The entry point reports any `ChatError` that it raises.
"""
