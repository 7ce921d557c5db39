"""Execution of one action on any graph: the graph's adapter, the action's runs, and the head's moves."""
