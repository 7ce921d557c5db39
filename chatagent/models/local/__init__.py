"""The embedded local model. `server` starts a child process that runs `__main__`, without LangChain."""
