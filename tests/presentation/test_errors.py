"""Tests that error hints name API keywords, which only the user interfaces convert to flags."""

import ast
import re

import pytest

from chatagent.errors import ChatError
from chatagent.presentation.errors import format_hint
from tests.support.paths import ROOT


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        ("`log` with `all=True` lists them.", "`log --all` lists them."),
        ("Pass `adopt=True`.", "Pass --adopt."),
        ("Check `db=`, or pass `overwrite=True`.", "Check --db, or pass --yes."),
        ('Pass `graph="a b.py:graph"`.', "Pass --graph a b.py:graph."),
        ("Set `unknown=True` in `log`.", "Set `unknown=True` in `log`."),
    ],
)
def test_keywords_are_displayed_as_flags(hint, expected):
    assert format_hint(ChatError("Failed.", hint)) == expected


def test_only_user_interface_packages_mention_flags_and_key_bindings():
    interface_packages = {"cli", "tui", "demo", "presentation"}
    for path in (ROOT / "chatagent").glob("*/**/*.py"):
        if path.relative_to(ROOT).parts[1] in interface_packages:
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                assert not re.search(r" --[a-z]{2}|Ctrl\+[A-Z]", node.value), f"{path}:{node.lineno}"
