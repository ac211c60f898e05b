"""Runs the functions of a module of cases, which only the ranks import, as that takes seconds."""

import ast
import importlib
from pathlib import Path


def names(module: str) -> list[str]:
    tree = ast.parse(Path(__file__).with_name(f"{module}.py").read_text())
    functions = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    return [name.removeprefix("case_") for name in functions if name.startswith("case_")]


def run(me, module: str, name: str, *arguments):
    cases = importlib.import_module(module)
    cases.hvd.init()
    return getattr(cases, f"case_{name}")(me, *arguments)
