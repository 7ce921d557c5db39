"""One LangChain chat model for each provider API."""
