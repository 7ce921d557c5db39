"""Opening a `Database` on a connection that the caller of `CompactSqliteSaver` owns and may also use."""

import sqlite3
import weakref

from chatagent.checkpoint.database import BUSY_TIMEOUT_SECONDS, Database


def open_shared_database(connection: sqlite3.Connection) -> Database:
    """Return a `Database` whose tables coexist with any others in `connection`'s database.

    The file's `application_id` and `user_version` belong to the caller, and are not changed.
    """
    if connection.isolation_level is not None:
        return Database(connection, is_shared=True)
    # In autocommit mode the stock saver begins no transaction, so a `SqliteStore` on the same connection may
    # begin one at any time. Avoid the conflict with a private connection or, in memory, by not using
    # transactions.
    if path := connection.execute("PRAGMA database_list").fetchone()[2]:
        private_connection = sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS, check_same_thread=False)
        database = Database(private_connection, is_shared=True)
        weakref.finalize(database, private_connection.close)
        return database
    return Database(connection, is_shared=True, has_transactions=False)
