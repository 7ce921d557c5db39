"""The LangGraph `BaseStore` that is provided to a user graph compiled without a store."""
