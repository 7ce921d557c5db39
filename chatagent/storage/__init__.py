"""The storage back ends, and the code that reads, searches, copies and erases threads in them.

`protocols` defines the store interfaces, which `sqlite`, `postgres` and `external` implement, and `factory`
selects a back end. docs/storage.md describes the formats.

This package does not contain all of the SQL. `chatagent.checkpoint` has the SQLite schema and the object
table, and import, export, ranking and retrieval run their own queries.

Reading a thread does not import LangGraph. Using a saver, copying checkpoints and erasing do.
"""
