"""Retrieval sources: documents, other threads and web search. The graph searches them all in one step."""
