"""Generate the SVG screenshots in docs/ by driving the TUI with key presses."""

import asyncio
import contextlib
import re
import shutil
import tempfile
from pathlib import Path

from chatagent import Chat
from chatagent.demo.sample import create_sample_chat_factory
from chatagent.tui.app import ChatApp

DOCS_DIRECTORY = Path(__file__).resolve().parent.parent / "docs"


async def capture_screenshot(open_chat, size, keys, is_ready):
    """Press `keys` in a TUI of `size`, wait until `is_ready(session)`, and return the screen as SVG."""
    app = ChatApp(open_chat)
    async with app.run_test(size=size) as pilot:
        for key in keys:
            await pilot.press(key)
            # TypingGuard treats a command key as text if another key follows while it is pending.
            while app.typing_guard.pending_keys:
                await pilot.pause(0.05)
        while app.session.action_queue or not is_ready(app.session) or len(app.workers):
            await pilot.pause(0.05)
        await pilot.pause(1)
        # Remove the web font, so that viewing the SVG makes no network request.
        return re.sub(r"@font-face \{.*?\}", "", app.export_screenshot(simplify=True), flags=re.DOTALL)


def convert_indent_to_offset(match):
    """Replace a text element's leading spaces with an x offset, because some SVG viewers drop them."""
    offset = match["spaces"].count("&") * 12.2
    x, length = float(match["x"]) + offset, float(match["length"]) - offset
    return f'x="{x:.1f}" {match["y"]} textLength="{length:.1f}"{match["rest"]}>'


def write_screenshot(name, *capture_arguments):
    svg = asyncio.run(capture_screenshot(*capture_arguments)).replace(
        "Fira Code", "DejaVu Sans Mono, Menlo, Consolas"
    )
    attributes_pattern = (
        r'x="(?P<x>[\d.]+)" (?P<y>y="[\d.]+") textLength="(?P<length>[\d.]+)"(?P<rest>[^>]*)>'
    )
    (DOCS_DIRECTORY / name).write_text(
        re.sub(attributes_pattern + "(?P<spaces>(&#160;)+)", convert_indent_to_offset, svg), "utf-8"
    )


with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
    edit_keys = ["up", "up", "up", "up", "e", *["backspace"] * len("cash?"), *"yen?", "enter"]
    write_screenshot(
        "edit.svg",
        create_sample_chat_factory(Path(directory)),
        (124, 34),
        edit_keys,
        lambda session: session.status_lines,
    )
    shutil.copy(DOCS_DIRECTORY / "support.py", ".")
    write_screenshot(
        "debugger.svg",
        lambda: Chat("debugged.db", graph="support.py:graph"),
        (124, 28),
        [*"How much is pro?", "enter"],
        lambda session: session.snapshot.stop,
    )
