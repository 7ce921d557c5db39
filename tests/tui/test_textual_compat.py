"""One test for each undocumented behaviour of Textual that the TUI depends on."""

import ast
import importlib
import inspect
import os
import pkgutil
import subprocess
import sys
import textwrap

import pytest
from textual._ansi_sequences import ANSI_SEQUENCES_KEYS
from textual._xterm_parser import XTermParser
from textual.app import App
from textual.message_pump import MessagePump
from textual.widgets import TextArea

import chatagent.tui
from chatagent.tui.textual_compat import map_alt_enter_to_newline, suppress_write_errors

ALT_ENTER = "\x1b\r"


def parse_keys(sequence):
    parser = XTermParser()
    return [event.key for event in (*parser.feed(sequence), *parser.feed(""))]


def run_python(source, **environment):
    command = [sys.executable, "-c", source]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


def list_private_names(cls):
    """Return the single-underscore methods and attributes that the body of `cls` defines."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    assigned_names = {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }
    method_names = {node.name for node in tree.body[0].body if hasattr(node, "name")}
    return {name for name in assigned_names | method_names if name[0] == "_" and name[:2] != "__"}


def test_alt_enter_is_parsed_as_enter_until_it_is_mapped(monkeypatch):
    monkeypatch.setitem(ANSI_SEQUENCES_KEYS, ALT_ENTER, ())  # Restores the table at teardown.
    del ANSI_SEQUENCES_KEYS[ALT_ENTER]
    assert parse_keys(ALT_ENTER)[-1] == "enter"
    map_alt_enter_to_newline()
    assert parse_keys(ALT_ENTER) == ["ctrl+j"]


@pytest.mark.skipif(sys.platform == "win32", reason="LinuxDriver needs termios")
async def test_the_driver_writes_to_the_wrapped_stderr():
    from textual.drivers.linux_driver import LinuxDriver

    original_stream = sys.__stderr__
    with suppress_write_errors():
        assert LinuxDriver(App())._file is sys.__stderr__ is not original_stream
    assert sys.__stderr__ is original_stream


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_unsuppressed_write_error_terminates_the_writer_thread():
    from textual.drivers._writer_thread import WriterThread

    with open(os.devnull) as read_only_stream:  # noqa: PTH123
        writer = WriterThread(read_only_stream)
        writer.write("frame")
        writer.start()
        writer.join(timeout=5)
    assert not writer.is_alive()


def test_the_launcher_sets_the_environment_before_textual_reads_it(monkeypatch):
    monkeypatch.delenv("TEXTUAL_DISABLE_KITTY_KEY", raising=False)
    monkeypatch.delenv("TEXTUAL_FPS", raising=False)
    source = "import chatagent.tui.launch, textual.constants as c; print(c.DISABLE_KITTY_KEY, c.MAX_FPS)"
    assert run_python(source) == "True 240"
    assert run_python(source, TEXTUAL_DISABLE_KITTY_KEY="0") == "False 240"


async def test_key_handlers_run_subclass_first_until_the_default_is_prevented():
    """`Prompt`, `Editor` and `TextArea` handle a key in this order, and none calls `super()`."""
    calls = []

    class Parent(TextArea):
        def on_key(self, event):
            calls.append(("parent", event.key, self.text))

    class Child(Parent):
        def on_key(self, event):
            calls.append(("child", event.key, self.text))
            if event.key == "b":
                event.prevent_default()

    class HostApp(App):
        def compose(self):
            yield Child()

    async with HostApp().run_test() as pilot:
        await pilot.press("a", "b")
        assert pilot.app.query_one(Child).text == "a"
    assert calls == [("child", "a", ""), ("parent", "a", ""), ("child", "b", "a")]


def test_no_subclass_overrides_a_private_name_of_textual():
    for module in pkgutil.walk_packages(chatagent.tui.__path__, "chatagent.tui."):
        importlib.import_module(module.name)
    pending_classes, subclasses = [MessagePump], set()
    while pending_classes:
        pending_classes += (children := pending_classes.pop().__subclasses__())
        subclasses |= {cls for cls in children if cls.__module__.startswith("chatagent.")}
    bases = {base for cls in subclasses for base in cls.__mro__ if base.__module__.startswith("textual.")}
    names_by_class = {cls: list_private_names(cls) for cls in subclasses | bases}
    conflicts = {
        f"{cls.__name__}.{name}"
        for cls in subclasses
        for base in bases.intersection(cls.__mro__)
        for name in names_by_class[cls] & names_by_class[base]
    }
    assert subclasses and conflicts == set()
