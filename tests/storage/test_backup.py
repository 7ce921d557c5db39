"""Tests that `backup` verifies its source before it overwrites the destination."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.paths import FIXTURES


def overwrite_bytes(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def zero_table_page(path):
    with closing(sqlite3.connect(path)) as connection:
        (page,) = connection.execute("SELECT rootpage FROM sqlite_master WHERE name = 'writes'").fetchone()
    overwrite_bytes(path, (page - 1) * 4096, bytes(4096))


def change_message_byte(path):
    path.write_bytes(path.read_bytes().replace(b"zanzibar", b"zanzibaR"))


def change_checkpoint_byte(path):
    path.write_bytes(path.read_bytes().replace(b"\xaechannel_values", b"\xc1channel_values"))


def truncate_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def truncate_to_zero(path):
    path.write_bytes(b"")


@pytest.mark.parametrize(("source", "destination"), [("chat.db", "backup.db"), ("backup.db", "chat.db")])
@pytest.mark.parametrize(
    "corrupt_file",
    [
        zero_table_page,
        change_message_byte,
        change_checkpoint_byte,
        truncate_half,
        truncate_to_zero,
        Path.unlink,
    ],
)
def test_a_corrupt_source_does_not_overwrite_the_destination(cli, source, destination, corrupt_file):
    cli("send", "zanzibar")
    cli("backup", "backup.db")
    original_bytes = Path(destination).read_bytes()
    corrupt_file(Path(source))
    assert source in cli("backup", destination, "--db", source, "--yes", code=1).err
    assert Path(destination).read_bytes() == original_bytes
    assert not list(Path().glob(".export-*"))


def test_a_source_without_threads_does_not_overwrite_the_destination(cli):
    cli("send", "zanzibar")
    cli("backup", "backup.db")
    cli("delete", "--yes")
    assert "has no threads" in cli("backup", "backup.db", "--yes", code=1).err
    assert len(cli("threads", "--db", "backup.db", "--json")) == 1


def test_a_valid_backup_overwrites_a_corrupt_database(cli):
    cli("send", "zanzibar")
    cli("send", "-c", "a secret of 0123456789abcdef")
    cli("forget", 3, "--yes")
    cli("backup", "backup.db")
    zero_table_page(Path("chat.db"))
    cli("backup", "chat.db", "--db", "backup.db", "--yes")
    assert cli("show", "--json")["messages"][0]["content"] == "zanzibar"


@pytest.mark.parametrize("name", ["format-1.db", "format-1-attachments.db", "format-2.db", "damaged.db"])
def test_files_of_released_versions_pass_the_verification(cli, name):
    shutil.copy(FIXTURES / name, "chat.db")
    assert cli("backup", "backup.db", "--json")["threads"] > 0
