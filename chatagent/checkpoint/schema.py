"""The database schema, as SQL statements and constants. docs/storage.md describes the tables."""

APPLICATION_ID = int.from_bytes(b"chat")
FORMAT_VERSION = 2
VALUE_COLUMNS = {"checkpoints": "checkpoint", "writes": "value", "chat_objects": "data"}
CITATION_MARKER = b"\xa5cites"  # the MessagePack key "cites", which every stored passage contains
# The indexed part of an object's hash. SQLite leaves stale copies of index entries in the file, and a full
# hash would allow a short erased secret to be brute-forced.
HASH_PREFIX_SQL = "CASE WHEN message_id > '' THEN 0 ELSE substr(hash, 1, 1) END"
HAS_CITATION_SQL = {
    table: f"instr({VALUE_COLUMNS[table]}, x'{CITATION_MARKER.hex()}')" for table in ("checkpoints", "writes")
}

# Portable SQL, which the PostgreSQL back end also runs.
CATALOG_STATEMENTS = [
    """CREATE TABLE IF NOT EXISTS chat_threads (
        id TEXT PRIMARY KEY,
        name TEXT UNIQUE,
        title TEXT NOT NULL DEFAULT '',
        head TEXT,
        message_count INTEGER NOT NULL DEFAULT 0,
        updated_at TEXT NOT NULL,
        used BIGINT NOT NULL DEFAULT 0,
        details TEXT NOT NULL DEFAULT '{}'
    )""",
    "CREATE INDEX IF NOT EXISTS chat_threads_by_use ON chat_threads (used, updated_at)",
    """CREATE TABLE IF NOT EXISTS chat_moves (
        thread_id TEXT NOT NULL,
        number INTEGER NOT NULL,
        action TEXT NOT NULL,
        other_head TEXT NOT NULL,
        undone INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (thread_id, number)
    )""",
]
# PostgreSQL only: each erasure inserts a row, and the row count is the cache generation.
CREATE_ERASURES_TABLE = (
    "CREATE TABLE IF NOT EXISTS chat_erasures (erased_at TIMESTAMPTZ NOT NULL DEFAULT now())"
)

FORMAT_2_STATEMENTS = [
    f"CREATE INDEX chat_objects_by_message ON chat_objects (thread_id, message_id, {HASH_PREFIX_SQL})",
    *(
        f"CREATE INDEX chat_citing_{table} ON {table} (thread_id) WHERE {condition}"
        for table, condition in HAS_CITATION_SQL.items()
    ),
    "CREATE TABLE chat_shards (number INTEGER PRIMARY KEY, indexed_up_to INTEGER NOT NULL)",
    "CREATE TABLE chat_waste (bytes INTEGER NOT NULL, has_stray_copies INTEGER NOT NULL)",
    "INSERT INTO chat_waste VALUES (0, 0)",
]
SCHEMA_STATEMENTS = [
    # The two `SqliteSaver` tables, declared here so that creating a database does not import LangGraph.
    """CREATE TABLE IF NOT EXISTS checkpoints (
        thread_id TEXT NOT NULL, checkpoint_ns TEXT NOT NULL DEFAULT '', checkpoint_id TEXT NOT NULL,
        parent_checkpoint_id TEXT, type TEXT, checkpoint BLOB, metadata BLOB,
        PRIMARY KEY (thread_id, checkpoint_ns, checkpoint_id)
    )""",
    """CREATE TABLE IF NOT EXISTS writes (
        thread_id TEXT NOT NULL, checkpoint_ns TEXT NOT NULL DEFAULT '', checkpoint_id TEXT NOT NULL,
        task_id TEXT NOT NULL, task_path TEXT NOT NULL DEFAULT '', idx INTEGER NOT NULL,
        channel TEXT NOT NULL, type TEXT, value BLOB,
        PRIMARY KEY (thread_id, checkpoint_ns, checkpoint_id, task_id, idx)
    )""",
    """CREATE TABLE chat_objects (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        thread_id TEXT NOT NULL,
        key INTEGER NOT NULL,
        message_id TEXT,
        hash BLOB NOT NULL,
        type TEXT NOT NULL,
        data BLOB NOT NULL,
        UNIQUE (thread_id, key)
    )""",
    "CREATE TABLE chat_meta (generation INTEGER NOT NULL)",
    "INSERT INTO chat_meta VALUES (0)",
    *FORMAT_2_STATEMENTS,
    *CATALOG_STATEMENTS,
    # Add catalog entries for the threads that a stock saver wrote before the file was converted.
    """INSERT INTO chat_threads (id, updated_at)
       SELECT DISTINCT thread_id, strftime('%Y-%m-%dT%H:%M:%S+00:00') FROM checkpoints""",
]
# Set only on a file that the app creates. In a shared database, these values belong to the host program.
OWNERSHIP_PRAGMAS = [f"PRAGMA application_id = {APPLICATION_ID}", f"PRAGMA user_version = {FORMAT_VERSION}"]
# Files from older versions of the stock saver lack this column.
ADD_TASK_PATH_COLUMN = "ALTER TABLE writes ADD COLUMN task_path TEXT NOT NULL DEFAULT ''"
