"""Rules for the source tree that import-linter cannot express."""

import ast
import graphlib
from collections import Counter

import grimp

from tests.support.paths import ROOT

PACKAGE = ROOT / "chatagent"


def list_definitions(path, *node_types):
    return [node.name for node in ast.parse(path.read_bytes()).body if isinstance(node, node_types)]


def test_the_root_package_has_few_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 8


def test_init_files_contain_no_logic():
    paths = PACKAGE.rglob("__init__.py")
    assert [path for path in paths if list_definitions(path, ast.FunctionDef, ast.ClassDef)] == []


def test_public_class_names_are_unique():
    counts = Counter(name for path in PACKAGE.rglob("*.py") for name in list_definitions(path, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1 and not name.startswith("_")] == []


def test_no_modules_form_an_import_cycle():
    graph = grimp.build_graph("chatagent", cache_dir=None)
    dependencies = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(graphlib.TopologicalSorter(dependencies).static_order()) == graph.modules
