"""A test module stands alone: what tests share is in helper modules."""

import ast
from pathlib import Path

TESTS = Path(__file__).parent


def imported_tests(source: str) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
    return [name for name in names if name.startswith(("test_", "conftest"))]


def test_nothing_imports_a_test_module():
    found = {file: imported_tests(file.read_text("utf-8")) for file in TESTS.rglob("*.py")}
    assert {file: names for file, names in found.items() if names} == {}


def test_both_kinds_of_import_are_found():
    source = "import os, test_a as a\ndef f():\n    from test_b import c"
    assert imported_tests(source) == ["test_a", "test_b"]
