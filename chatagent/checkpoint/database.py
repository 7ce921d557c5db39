"""A thread-safe SQLite connection with schema setup, nested transactions, locks and descriptive errors."""

import hashlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

lazy from filelock import FileLock

from chatagent.checkpoint import schema
from chatagent.errors import ChatError, StorageError
from chatagent.system.debouncer import Debouncer

BUSY_TIMEOUT_SECONDS = 60
IDLE_CHECKPOINT_SECONDS = 0.7
_CAUSE_AND_HINT_BY_ERROR = {
    "FULL": ("The disk that holds {} is full.", "Free some disk space; previously saved data is intact."),
    "IOERR": ("Cannot write to or read from {}.", "The disk may be full or failing."),
    "READONLY": ("{} is read-only.", "Make the file, its -wal and -shm files and its directory writable."),
    "NOTADB": ("{} is not a database.", "Check `db=`; the file was not modified."),
    "CORRUPT": ("{} is corrupt.", "Restore a backup, or try the sqlite3 shell's `.recover`."),
    "CANTOPEN": ("Cannot open {}.", "Check the path and its permissions."),
    "BUSY": ("{} is locked by another process.", "Close that process and retry."),
}


def connect_sqlite(path: Path | str) -> sqlite3.Connection:
    """Open the database at `path`. A new file and its directory are accessible only to their owner.

    A file in a directory that is not writable is opened read-only.

    Raises:
        StorageError: The file cannot be created or opened.
    """
    try:
        if str(path) not in (":memory:", ""):
            file_path = Path(path)
            if file_path.is_file() and not os.access(file_path.resolve().parent, os.W_OK):
                return connect_read_only(file_path)
            file_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not file_path.exists() or (file_path.is_file() and not file_path.stat().st_size):
                # Avoid open() and close(): closing the file would release this process's SQLite locks.
                file_path.touch(0o600)
                file_path.chmod(0o600)
        return sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS, check_same_thread=False)
    except OSError as error:
        raise StorageError(f"Cannot open {path}: {error.strerror}.", "Check `db=`.") from error
    except sqlite3.Error as error:
        raise to_storage_error(error, str(path)) from error


def connect_read_only(path: Path) -> sqlite3.Connection:
    """Open `path` read-only without creating -wal or -shm files, which `mode=ro` alone would create."""
    path = path.resolve()
    has_wal, has_wal_index = (Path(f"{path}-{suffix}").exists() for suffix in ("wal", "shm"))
    lockless_vfs = "win32-none" if os.name == "nt" else "unix-none"
    uri_query = (
        "immutable=1" if not has_wal else "mode=ro" if has_wal_index else f"mode=ro&vfs={lockless_vfs}"
    )
    connection = sqlite3.connect(
        f"{path.as_uri()}?{uri_query}", uri=True, timeout=BUSY_TIMEOUT_SECONDS, check_same_thread=False
    )
    if has_wal and not has_wal_index:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the WAL index in memory
    return connection


class Database:
    """A SQLite connection that has chatagent's schema and is safe to use from several threads.

    Queries and transactions raise `StorageError` instead of `sqlite3.Error`.

    Attributes:
        connection: The underlying connection.
        lock: The re-entrant lock that serializes use of `connection`.
        path: The database file's path, or "" for an in-memory database.
        rollback_count: The number of transactions that have been rolled back.
        pending_migration: A function that runs before the next write and is cleared once it succeeds. It may
            migrate the file, or raise to reject the write.
        has_stock_tables: Whether the file has a stock saver's tables that have not been converted.
        is_app_database: Whether the file has chatagent's `application_id`, that is, the app created it.
    """

    def __init__(
        self, connection: sqlite3.Connection, *, is_shared: bool = False, has_transactions: bool = True
    ) -> None:
        """Wrap `connection`, and create the schema if the database needs it.

        Args:
            connection: An open connection.
            is_shared: Whether the database may also contain another program's tables. If false, it must be a
                chatagent database or empty.
            has_transactions: If false, `transaction` only holds `lock`, and each statement autocommits.

        Raises:
            StorageError: The file has a newer format, or belongs to another program and is not shared.
        """
        self.connection, self._has_transactions = connection, has_transactions
        self.lock = threading.RLock()
        self.rollback_count = 0
        self._transaction_depth = 0
        self._thread_locks: dict[str, threading.Lock] = {}
        # This pragma works even if the file is not a database.
        self.path: str = connection.execute("PRAGMA database_list").fetchone()[2]
        self._file_identity = self._get_file_identity()
        self._after_write: Callable[[], None] = lambda: None
        self._idle_debouncer = Debouncer(IDLE_CHECKPOINT_SECONDS, self._truncate_wal_on_idle)
        self.pending_migration: Callable[[], None] | None = None
        self.has_stock_tables = is_shared and self._needs_schema(is_shared) and self.has_table("checkpoints")
        if not self.has_stock_tables and self._needs_schema(is_shared):
            self.create_schema(is_shared)
        elif not self.has_stock_tables and not self._has_task_path():
            self._add_task_path_column(is_shared)
        self.is_app_database = self.fetch_value("PRAGMA application_id") == schema.APPLICATION_ID
        if self.is_app_database or not is_shared:
            # By default, most SQLite builds leave deleted content in the free pages.
            self.run_query("PRAGMA secure_delete = ON")

    @classmethod
    def open(cls, path: Path | str) -> Self:
        """Open or create the app's database at `path`. Its WAL is truncated whenever writes go idle.

        Raises:
            StorageError: The file cannot be opened, has a newer format, or is not a chatagent database.
        """
        connection = connect_sqlite(path)
        try:
            db = cls(connection)
            db._after_write = db._idle_debouncer.restart
            return db
        except (StorageError, sqlite3.Error) as error:
            connection.close()
            raise to_storage_error(error, str(path)) if isinstance(error, sqlite3.Error) else error from None

    @property
    def is_migration_pending(self) -> bool:
        """Whether the next write must first migrate the tables from an older format or a stock saver's."""
        return self.pending_migration is not None

    def close(self) -> None:
        """Stop the idle WAL checkpoint timer and close the connection."""
        self._idle_debouncer.stop()
        with self.lock:
            self.connection.close()

    def check_file_exists(self) -> None:
        """Raise `StorageError` if the file has been deleted or replaced since it was opened.

        SQLite would keep writing to the unlinked file, and that data would be lost when the process exits.
        """
        if self._get_file_identity() != self._file_identity:
            raise StorageError(
                f"{self.path} was deleted or replaced, so no more changes can be saved.",
                "Run `backup` in this process to save the open database, then restart.",
            )

    def truncate_wal(self, timeout: float = BUSY_TIMEOUT_SECONDS) -> bool:
        """Checkpoint the WAL into the database file and truncate it.

        Returns:
            False if another connection is still using the WAL after `timeout` seconds.
        """
        with self.lock:
            deadline = time.monotonic() + timeout
            self.run_query(f"PRAGMA busy_timeout = {int(timeout * 1000)}")
            try:
                # `busy_timeout` does not apply while another connection is checkpointing, so retry.
                while (
                    is_busy := self.fetch_value("PRAGMA wal_checkpoint(TRUNCATE)")
                ) and time.monotonic() < deadline:
                    time.sleep(0.01)
                return not is_busy
            finally:
                self.run_query(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_SECONDS * 1000}")

    def backup_to(self, path: Path) -> None:
        """Write a complete, consistent copy of the database to `path`, even while other processes write."""
        try:
            with self.lock, closing(sqlite3.connect(path)) as destination:
                self.connection.backup(destination)
        except sqlite3.Error as error:
            is_source_corrupt = error.sqlite_errorname.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))
            raise to_storage_error(error, self.path if is_source_corrupt else str(path)) from error

    def run_query(self, sql: str, *parameters: Any) -> list[Any]:
        """Execute `sql` with `parameters` bound, and return all result rows."""
        with self.lock:
            try:
                return self.connection.execute(sql, parameters).fetchall()
            except sqlite3.Error as error:
                raise to_storage_error(error, self.path) from error

    def fetch_value(self, sql: str, *parameters: Any) -> Any:
        """Execute `sql` and return the first column of the first row, or None if there is no row."""
        rows = self.run_query(sql, *parameters)
        return rows[0][0] if rows else None

    def has_table(self, name: str) -> bool:
        """Return whether the schema has a table, or another object, called `name`."""
        return bool(self.run_query("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    @contextmanager
    def transaction(self, *, write: bool = True) -> Iterator[None]:
        """Run the block atomically, holding `lock`. A nested call joins the outer transaction.

        With `write`, any pending migration runs first, and the transaction takes SQLite's write lock at once.
        """
        with self.lock:
            if write and self.pending_migration:
                self._run_migration(self.pending_migration)
            self._transaction_depth += 1
            # If the connection's owner has a transaction open, a write commits it and a read does not.
            owns_transaction = (
                self._transaction_depth == 1
                and self._has_transactions
                and (write or not self.connection.in_transaction)
            )
            try:
                if self._has_transactions and not self.connection.in_transaction:
                    if write:
                        self.check_file_exists()
                    self.connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                yield
                if owns_transaction:
                    self.connection.commit()
                    if write:
                        self._after_write()
            except BaseException as error:
                if owns_transaction:
                    self.rollback_count += 1
                    self.connection.rollback()
                if isinstance(error, sqlite3.Error):
                    raise to_storage_error(error, self.path) from error
                raise
            finally:
                self._transaction_depth -= 1

    @contextmanager
    def hold_lock(self, name: str, timeout: float) -> Iterator[None]:
        """Hold the cross-process lock `name` during the block. The OS releases it if the process dies.

        An in-memory database uses a thread lock instead of a lock file.

        Raises:
            TimeoutError: The lock was not acquired within `timeout` seconds.
            StorageError: The lock file cannot be created.
        """
        if not self.path:
            lock: Any = self._thread_locks.setdefault(name, threading.Lock())
        else:
            digest = hashlib.sha256(name.encode()).hexdigest()[:16]
            lock = FileLock(f"{self.path}-locks{os.sep}{digest}", mode=0o600)
        try:
            if not lock.acquire(timeout=timeout):
                raise TimeoutError
        except TimeoutError:
            raise
        except OSError as error:
            raise StorageError(
                f"Cannot create a lock file in {self.path}-locks: {error.strerror}."
            ) from error
        try:
            yield
        finally:
            lock.release()

    def get_generation(self) -> tuple[int, int]:
        """Return a token that changes whenever cached objects may have become invalid.

        It changes when any process erases objects, and when this connection rolls back a transaction.
        """
        if self.has_stock_tables and not self.has_table("chat_meta"):
            return 0, self.rollback_count
        return self.fetch_value("SELECT generation FROM chat_meta"), self.rollback_count

    def get_data_version(self) -> int:
        """Return SQLite's `data_version`, which changes whenever another connection commits."""
        return int(self.fetch_value("PRAGMA data_version"))

    def check_not_database_file(self, path: Path) -> None:
        """Raise `ChatError` if the output file `path` is this database's own file."""
        if self._file_identity and self._get_file_identity(path) == self._file_identity:
            raise ChatError(f"{path} is the chat database itself.", "Choose a different output path.")

    def _get_file_identity(self, path: Path | None = None) -> tuple[int, int] | None:
        """Return the device and inode of `path`, by default the database file, or None if it is missing."""
        try:
            file_stat = os.stat(path or self.path)  # noqa: PTH116 (a Path would cost more than the call)
        except OSError:
            return None
        return file_stat.st_dev, file_stat.st_ino

    def _truncate_wal_on_idle(self) -> None:
        """Truncate the WAL, or schedule a retry if it is in use.

        With an empty WAL, a copy of the database file alone is complete, and no stale WAL can be applied to a
        restored file.
        """
        with suppress(StorageError):
            self.check_file_exists()
            if not self.truncate_wal(timeout=0):
                self._idle_debouncer.restart()

    def _run_migration(self, migrate: Callable[[], None]) -> None:
        self.pending_migration = None  # prevents recursion: `migrate` opens a write transaction
        try:
            migrate()
        except BaseException:
            self.pending_migration = migrate
            raise

    def create_schema(self, is_shared: bool) -> None:
        """Create the missing tables and columns. Unless `is_shared`, also mark a new file as chatagent's."""
        with self.hold_lock("", timeout=BUSY_TIMEOUT_SECONDS):
            if self.connection.in_transaction:  # commit it, as the stock saver's `setup` does
                self.connection.commit()
            self.run_query("PRAGMA journal_mode = WAL")
            with self.transaction():
                if self._needs_schema(is_shared):
                    for statement in (*schema.SCHEMA_STATEMENTS, *schema.OWNERSHIP_PRAGMAS * (not is_shared)):
                        self.run_query(statement)
                if not self._has_task_path():
                    self.run_query(schema.ADD_TASK_PATH_COLUMN)
        self.has_stock_tables = False

    def _add_task_path_column(self, is_shared: bool) -> None:
        """Add `writes.task_path`, unless the database is shared and read-only: reads work without it."""
        try:
            self.create_schema(is_shared)
        except StorageError as error:
            error_name = getattr(error.__cause__, "sqlite_errorname", "")
            if not (is_shared and (isinstance(error.__cause__, OSError) or "READONLY" in error_name)):
                raise

    def _has_task_path(self) -> bool:
        return bool(self.run_query("SELECT 1 FROM pragma_table_info('writes') WHERE name = 'task_path'"))

    def _needs_schema(self, is_shared: bool) -> bool:
        """Return whether the tables must be created. Raises `StorageError` if the file is unsupported."""
        with self.transaction(write=False):
            application_id, version = (
                self.fetch_value("PRAGMA application_id"),
                self.fetch_value("PRAGMA user_version"),
            )
            tables = {name for (name,) in self.run_query("SELECT name FROM sqlite_master")}
        if application_id == schema.APPLICATION_ID and version > schema.FORMAT_VERSION:
            cause = f"{self.path} was written by a newer chatagent (format {version})."
            raise StorageError(cause, "Upgrade chatagent to open it.")
        if application_id == schema.APPLICATION_ID or tables >= {"chat_objects", "chat_meta"}:
            return False
        if is_shared or not (application_id or version or tables):
            return True
        raise StorageError(f"{self.path} is another program's database.", "Pass another `db=`.")


def to_storage_error(error: sqlite3.Error, path: str) -> StorageError:
    """Convert a SQLite error on the file `path` to a `StorageError` with a cause and a hint."""
    result_code = getattr(error, "sqlite_errorname", "_").split("_")[1]
    cause, hint = _CAUSE_AND_HINT_BY_ERROR.get(result_code, (f"SQLite failed on {{}}: {error}.", ""))
    return StorageError(cause.replace("{}", path), hint)
