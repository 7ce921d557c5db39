"""Tests each assumption of `checkpoint/aiosqlite_compat.py` against the installed aiosqlite."""

import asyncio
import re
import sqlite3
import threading
from pathlib import Path

import aiosqlite
import pytest

from chatagent.checkpoint import aiosqlite_compat
from chatagent.checkpoint.aiosqlite_compat import AiosqliteWorker


@pytest.fixture
async def connection():
    async with aiosqlite.connect(":memory:") as connection:
        yield connection


async def test_execute_runs_a_function_on_the_connection_thread(connection):
    assert await connection._execute(threading.current_thread) is connection._thread
    assert connection._thread is not threading.current_thread()


async def test_execute_propagates_an_exception(connection):
    with pytest.raises(ZeroDivisionError):
        await connection._execute(lambda: 1 / 0)


async def test_conn_is_the_underlying_sqlite3_connection(connection):
    await connection.execute("CREATE TABLE numbers AS SELECT 7")
    assert isinstance(connection._conn, sqlite3.Connection)
    rows = await connection._execute(lambda: connection._conn.execute("SELECT * FROM numbers").fetchall())
    assert rows == [(7,)]


async def test_conn_rejects_calls_from_other_threads(connection):
    with pytest.raises(sqlite3.ProgrammingError, match="same thread"):
        connection._conn.execute("SELECT 1")


async def test_the_thread_has_no_ident_until_the_connection_is_awaited():
    connection = aiosqlite.connect(":memory:")
    assert connection._thread.ident is None
    async with connection:
        assert connection._thread.ident is not None


async def test_awaiting_an_open_connection_raises(connection):
    """This is why the connection is awaited under a lock, and only if its thread has not started."""
    with pytest.raises(RuntimeError, match="started once"):
        await connection


async def test_concurrent_calls_open_an_unawaited_connection_once():
    worker = AiosqliteWorker(connection := aiosqlite.connect(":memory:"))
    try:
        results = await asyncio.gather(
            *(worker.run_async(lambda: worker.is_current_thread) for _ in range(3))
        )
    finally:
        await connection.close()
    assert (results, worker.is_current_thread) == ([True] * 3, False)


async def test_a_blocking_call_from_another_thread_runs_on_the_connection_thread(connection):
    worker = AiosqliteWorker(connection)
    row = await asyncio.to_thread(
        worker.run_blocking, lambda: worker.sqlite_connection.execute("SELECT 7").fetchone()
    )
    assert row == (7,)


async def test_a_blocking_call_from_the_event_loop_raises_instead_of_deadlocking(connection):
    with pytest.raises(asyncio.InvalidStateError, match="use the async interface"):
        AiosqliteWorker(connection).run_blocking(lambda: None)


def test_no_other_module_uses_private_names():
    private_name = re.compile(r"aiosqlite[\w.]*\._|(?<!self)\._(conn|connection|execute|thread|tx)\b")
    package_directory = Path(aiosqlite_compat.__file__).parent.parent
    sources = {
        path.name: path.read_text("utf-8")
        for path in package_directory.rglob("*.py")
        if "aiosqlite" in path.read_text("utf-8")
    }
    assert [name for name, source in sources.items() if private_name.search(source)] == [
        "aiosqlite_compat.py"
    ]
