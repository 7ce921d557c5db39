"""Operating system services: files, directories, the editor, signals, secrets and the event loop."""
