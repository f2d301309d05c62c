"""Check that names are unique across the library. import-linter checks the layers."""

import ast
from collections import Counter
from pathlib import Path

SOURCES = sorted((Path(__file__).parents[1] / "lib" / "prmbook").rglob("*.py"))


def find_duplicates(names):
    counts = Counter(names)
    assert len(counts) > 100
    return [name for name, count in counts.items() if count > 1]


def test_module_names_are_unique():
    names = (path.parent.name if path.stem == "__init__" else path.stem for path in SOURCES)
    assert find_duplicates(names) == []


def test_class_names_are_unique():
    names = []
    for path in SOURCES:
        names += [node.name for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ClassDef)]
    assert find_duplicates(names) == []
