"""PostgreSQL access through a URL, a connection or a pool, with advisory locks and reconnection."""

import re
import selectors
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any
from urllib.parse import unquote

from chatagent.errors import StorageError, make_missing_extra_error
from chatagent.storage.read_only import raise_read_only

try:
    import psycopg
    from psycopg.rows import dict_row, tuple_row
except ImportError:
    raise make_missing_extra_error("PostgreSQL", "postgres") from None

Connection = psycopg.Connection[Any]
_RECONNECT_DELAY_SECONDS = 0.5
_LOCK_POLL_SECONDS = 0.005
# These detect an unreachable server within seconds. The URL can override them.
_DEFAULT_CONNECTION_OPTIONS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "tcp_user_timeout": 20_000,
}


def connect_postgres(url: str) -> Connection:
    """Open an autocommit connection to `url`.

    Raises:
        StorageError: The connection failed. The password is masked in the message.
    """
    try:
        url_options = psycopg.conninfo.conninfo_to_dict(url)
        options: Any = {
            name: value for name, value in _DEFAULT_CONNECTION_OPTIONS.items() if name not in url_options
        }
        return psycopg.connect(url, autocommit=True, row_factory=dict_row, **options)
    except (psycopg.Error, UnicodeError) as error:
        cause = str(error)
        # The error for a malformed URL can quote parts of the password, as a host or an invalid token.
        for password in re.findall(r"(?:://[^:/@]*:(.+)@|[?&]password=([^&]+))", url):
            parts = re.split(r"[@/:?&=]", "".join(password))
            for part in sorted(filter(None, {*parts, *map(unquote, parts)}), key=len, reverse=True):
                cause = re.sub(rf"(?<![a-z]){re.escape(part)}(?![a-z])", "***", cause)
        raise _build_storage_error(
            cause, "Check the URL and the server. In a password, write @ as %40."
        ) from None


class PostgresSession:
    """A connection and its client-side state. `lock` restricts it to one Python thread at a time."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.lock = connection, threading.RLock()
        self.in_transaction = False
        self.is_released = False
        self.query_cache: dict[object, list[Any]] = {}  # See `PostgresDatabase.run_cached_query`.
        # Advisory locks are reentrant on one connection, so this set excludes the connection's other users.
        self.acquired_lock_names: set[str] = set()

    @property
    def is_disconnected(self) -> bool:
        """Whether the connection is closed.

        Input on an idle connection usually means that the server is closing it, so a query then probes it.
        """
        with self.lock:
            if not (self.connection.closed or self.in_transaction) and _has_pending_input(self.connection):
                with suppress(psycopg.Error):
                    self.connection.execute("SELECT 1")
            return self.connection.closed


class PostgresDatabase:
    """The `SqlDatabase` implementation for PostgreSQL. Driver errors are raised as `StorageError`.

    All queries under an advisory lock use the connection that holds the lock. If that connection is lost, and
    the lock with it, the action cannot write again. The next action reconnects.

    Args:
        source: A URL, or a `PostgresSaver`'s connection or connection pool.

    Attributes:
        is_read_only: Whether `transaction` and `hold_lock` raise `ReadOnlyError`.
    """

    def __init__(self, source: Any) -> None:

        self.is_read_only = False
        self._pinned_session: ContextVar[PostgresSession | None] = ContextVar("session", default=None)
        self._reconnect_lock = threading.Lock()
        self._reconnect_failure: tuple[float, StorageError] | None = None
        self._pool = None if isinstance(source, str | psycopg.Connection) else source
        self._owns_connection = isinstance(source, str)
        if isinstance(source, str):
            self._connect: Callable[[], Connection] = partial(connect_postgres, source)
            self._session = PostgresSession(self._connect())
        elif self._pool is None:
            self._connect = partial(
                connect_postgres,
                psycopg.conninfo.make_conninfo(source.info.dsn, password=source.info.password or None),
            )
            self._session = PostgresSession(source)

    def run_query(self, sql: str, *parameters: Any) -> list[Any]:
        """Execute `sql`, which uses `?` placeholders, and return all result rows as tuples."""
        with (
            self.acquire_session() as session,
            session.connection.cursor(row_factory=tuple_row, binary=True) as cursor,
        ):
            if not sql.startswith("SELECT") or "advisory" in sql:
                session.query_cache.clear()
            cursor.execute(sql.replace("%", "%%").replace("?", "%s"), parameters)
            return cursor.fetchall() if cursor.description else []

    def has_table(self, name: str) -> bool:
        """Return whether the table `name` exists on the search path."""
        return bool(self.fetch_value("SELECT to_regclass(?) IS NOT NULL", name))

    def fetch_value(self, sql: str, *parameters: Any) -> Any:
        """Return the first column of the first result row, or None if there are no rows."""
        return next((row[0] for row in self.run_query(sql, *parameters)), None)

    def run_cached_query(self, sql: str, *parameters: Any, lock_name: str | None = None) -> list[Any]:
        """Run a query, caching its result while the lock `lock_name` (by default, any lock) is held.

        A write or a lock operation clears the cache, and a transaction bypasses it. Without the cache, an
        action would make about 30 round trips to read its thread's row.
        """
        session = self._pinned_session.get()
        if (
            session is None
            or session.in_transaction
            or not (lock_name in session.acquired_lock_names if lock_name else session.acquired_lock_names)
        ):
            return self.run_query(sql, *parameters)
        with session.lock:
            if (key := (sql, *parameters)) not in session.query_cache:
                session.query_cache[key] = self.run_query(sql, *parameters)
            return session.query_cache[key]

    @property
    def in_transaction(self) -> bool:
        """Whether the current context is inside `transaction`."""
        return bool((session := self._pinned_session.get()) and session.in_transaction)

    @contextmanager
    def acquire_session(self) -> Iterator[PostgresSession]:
        """Yield the current context's session for exclusive use, raising driver errors as `StorageError`."""
        with self._pin_session() as session, session.lock:
            try:
                yield session
            except psycopg.Error as error:
                if session.connection.closed:
                    cause = f"the connection was lost ({str(error).splitlines()[0]})"
                    raise _build_storage_error(
                        cause, "Committed data is intact. The next operation tries to reconnect."
                    ) from None
                raise _build_storage_error(str(error), "") from None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Open a transaction, or join the transaction that is already open."""
        if self.is_read_only:
            raise_read_only()
        with self.acquire_session() as session, ExitStack() as stack:
            if not session.in_transaction:
                stack.enter_context(session.connection.transaction())
                session.in_transaction = True
                stack.callback(setattr, session, "in_transaction", False)
            yield

    @contextmanager
    def hold_lock(self, name: str, timeout: float) -> Iterator[None]:
        """Hold the advisory lock `name`. Raises `TimeoutError` after waiting `timeout` seconds."""
        if self.is_read_only:
            raise_read_only()
        deadline = time.monotonic() + timeout
        with self._pin_session() as session:
            # Poll, because the blocking `pg_advisory_lock` would stall the connection's other users and the
            # concurrent index creation in `PostgresSaver.setup`.
            while not self._try_lock(session, name):
                if time.monotonic() > deadline:
                    raise TimeoutError
                time.sleep(_LOCK_POLL_SECONDS)
            try:
                yield
            finally:
                with suppress(StorageError):  # A lost connection has already released the lock.
                    self.run_query("SELECT pg_advisory_unlock(hashtext(?))", name)
                session.acquired_lock_names.discard(name)

    def close(self) -> None:
        """Close the connection and prevent reconnection, unless the caller owns the connection or pool."""
        if self._owns_connection:
            self._session.connection.close()
            self._connect = _raise_closed

    def _try_lock(self, session: PostgresSession, name: str) -> bool:
        """Try to acquire the advisory lock `name` without blocking, and return whether that succeeded."""
        with session.lock:
            if is_acquired := name not in session.acquired_lock_names and self.fetch_value(
                "SELECT pg_try_advisory_lock(hashtext(?))", name
            ):
                session.acquired_lock_names.add(name)
        return bool(is_acquired)

    @contextmanager
    def _pin_session(self) -> Iterator[PostgresSession]:
        """Bind one session to the current context, including the Python threads that inherit the context."""
        if (pinned_session := self._pinned_session.get()) and not pinned_session.is_released:
            yield pinned_session
            return
        with ExitStack() as stack:
            session = (
                stack.enter_context(self._borrow_pool_session()) if self._pool else self._get_live_session()
            )
            stack.callback(self._pinned_session.reset, self._pinned_session.set(session))
            yield session

    def _get_live_session(self) -> PostgresSession:
        """Return the shared session, reconnecting if needed, at most once per `_RECONNECT_DELAY_SECONDS`."""
        with self._reconnect_lock:
            if self._session.is_disconnected:
                if self._reconnect_failure and time.monotonic() < self._reconnect_failure[0]:
                    raise StorageError(self._reconnect_failure[1].cause, self._reconnect_failure[1].hint)
                try:
                    self._session, self._owns_connection = PostgresSession(self._connect()), True
                except StorageError as error:
                    reconnect_error = StorageError(
                        error.cause, "The connection was lost. The next operation tries to reconnect."
                    )
                    self._reconnect_failure = time.monotonic() + _RECONNECT_DELAY_SECONDS, reconnect_error
                    raise reconnect_error from None
            return self._session

    @contextmanager
    def _borrow_pool_session(self) -> Iterator[PostgresSession]:
        """Yield a live connection from the pool in autocommit mode, and then restore and return it."""
        pool: Any = self._pool
        try:
            while (session := PostgresSession(pool.getconn())).is_disconnected:
                pool.putconn(session.connection)  # The pool replaces a closed connection.
        except psycopg.Error as error:
            raise _build_storage_error(str(error), "Check the server, and the size of the pool.") from None
        connection, had_autocommit = session.connection, session.connection.autocommit
        try:
            connection.autocommit = True
            yield session
        finally:
            session.is_released = True
            with suppress(psycopg.Error):
                connection.autocommit = had_autocommit
            pool.putconn(connection)


def _has_pending_input(connection: Connection) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(connection.fileno(), selectors.EVENT_READ)
        return bool(selector.select(0))


def _raise_closed() -> Connection:
    raise StorageError("This chat has been closed.")


def _build_storage_error(cause: str, hint: str) -> StorageError:
    return StorageError(f"PostgreSQL: {(cause.splitlines() or [''])[0].rstrip('.')}.", hint)
