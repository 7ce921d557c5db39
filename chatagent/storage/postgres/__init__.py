"""The PostgreSQL back end: checkpoints in the stock `PostgresSaver`'s tables, plus catalog tables."""
