"""Migrate a SQLite database from format 1 to format 2, in one transaction."""

from functools import partial

from chatagent.checkpoint import attachments, schema
from chatagent.checkpoint.database import Database
from chatagent.checkpoint.objects import ObjectTable, compute_content_hash
from chatagent.storage.search import drop_temporary_index

_FORMAT_2_STATEMENTS = [
    "DROP TABLE chat_search",  # The next search rebuilds the index.
    "DROP INDEX chat_objects_by_content",
    "ALTER TABLE chat_meta DROP COLUMN indexed_up_to",
    *schema.FORMAT_2_STATEMENTS,
    "UPDATE chat_waste SET has_stray_copies = 1",
]


def is_outdated(db: Database) -> bool:
    """Return whether `db` is in format 1, which is identified by its `chat_search` table."""
    return db.has_table("chat_search")


def migrate_on_first_write(db: Database) -> None:
    """Defer the migration of a format 1 database until something writes to it. It is readable as it is."""
    if is_outdated(db):
        db.pending_migration = partial(_migrate_database, db)


def _migrate_database(db: Database) -> None:
    with db.transaction():
        drop_temporary_index(db)
        if is_outdated(db):  # Another process may have migrated the file first.
            _migrate_to_format_2(db)


def _migrate_to_format_2(db: Database) -> None:
    """Update the schema, and move the attachments out of their messages into separate objects."""
    for statement in _FORMAT_2_STATEMENTS:
        db.run_query(statement)
    if db.is_app_database:
        db.run_query(f"PRAGMA user_version = {schema.FORMAT_VERSION}")
    large_objects_query = "SELECT id FROM chat_objects WHERE type = 'msgpack' AND length(data) > ?"
    for (rowid,) in db.run_query(large_objects_query, attachments.MIN_ATTACHMENT_LENGTH):
        ((thread_id, old_data),) = db.run_query(
            "SELECT thread_id, data FROM chat_objects WHERE id = ?", rowid
        )
        if (
            new_data := attachments.extract_attachments(ObjectTable(db, thread_id), "msgpack", old_data)
        ) != old_data:
            db.run_query(
                "UPDATE chat_objects SET data = ?, hash = ? WHERE id = ?",
                new_data,
                compute_content_hash(new_data),
                rowid,
            )
