"""Tests of importing nested zip archives, and of the limits on their depth, size and count."""

import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from chatagent import ChatError
from chatagent.interchange.importers import archives, json_stream


def build_zip(members, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_export_zip(text):
    return build_zip(
        {"conversations.json": json.dumps([{"role": "user", "content": text}]), "user.json": "{}"}
    )


def import_zip(chat, content):
    Path("outer.zip").write_bytes(content)
    return chat.import_from("outer.zip")


def test_privacy_portal_archive_is_imported_zipped_or_extracted(chat, home):
    members = {
        "Profile/account.json": "{}",
        "Activity/Conversations__a-0001.zip": build_export_zip("one"),
        "Activity/Conversations__a-0002.zip": build_export_zip("two"),
        "Activity/Files__a-0001.zip": b"never opened",
    }
    result = import_zip(chat, build_zip(members))
    assert (len(result.threads), result.skipped) == (2, [])
    with zipfile.ZipFile("outer.zip") as archive:
        archive.extractall("unpacked")
    assert chat.import_from("unpacked").unchanged == 2


def test_corrupt_inner_zip_is_reported_and_the_rest_are_imported(chat):
    result = import_zip(
        chat,
        build_zip(
            {"a.zip": build_export_zip("one")[:40], "b.zip": build_zip({"c.zip": build_export_zip("two")})}
        ),
    )
    assert (len(result.threads), result.skipped) == (1, ["a.zip: File is not a zip file"])


def test_zip_nesting_depth_is_limited(chat):
    content = build_export_zip("deep")
    for _ in range(archives.MAX_ZIP_DEPTH):
        content = build_zip({"in.zip": content})
    with pytest.raises(ChatError, match=r"in.zip/in.zip/in.zip: the limit is 3 levels of nested zips"):
        import_zip(chat, content)


def test_inner_zips_are_limited_in_size_and_number(chat, monkeypatch):
    monkeypatch.setattr(archives, "MIN_EXTRACTION_BUDGET_BYTES", 10_000)
    monkeypatch.setattr(archives, "MAX_INNER_ZIPS", 2)
    result = import_zip(
        chat,
        build_zip(
            {"a.zip": bytes(5_000_000), "b.zip": build_export_zip("one"), "c.zip": build_export_zip("two")}
        ),
    )
    assert len(result.threads) == 1
    assert [reason[:25] for reason in result.skipped] == [
        "a.zip: it unpacks to 5 MB",
        "c.zip: the limit is 2 nes",
    ]


def test_inner_zip_contents_count_towards_the_size_limit(chat, monkeypatch):
    monkeypatch.setattr(archives, "MAX_SOURCE_BYTES", 100_000)
    with pytest.raises(ChatError, match="The limit is"):
        import_zip(chat, build_zip({"a.zip": build_export_zip("x" * 200_000)}))


def test_inner_zip_is_not_loaded_into_memory():
    inner_zip = build_zip({"photo.png": bytes(30_000_000), "conversations.json": "[[]]"}, zipfile.ZIP_STORED)
    Path("outer.zip").write_bytes(build_zip({"a.zip": inner_zip}))
    tracemalloc.start()
    try:
        values = list(json_stream.iter_json_values(Path("outer.zip"), [], lambda event: None))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert values == [("a.zip/conversations.json, conversation 1", [])]
    assert peak_bytes < 5_000_000
