"""Read the tables of LangGraph's stock SQLite and PostgreSQL savers, which store messages inline."""
