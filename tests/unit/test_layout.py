"""Tests the layout rules that no linter holds: small folders, unique class names, and docstrings.

The rules on imports are import-linter's, in pyproject.toml.
"""

import ast
from collections import Counter, defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MAX_MODULES_PER_FOLDER = 20
NAMED_BY_RAY = (
    "shared/roost/ray_compat/adapter/",
    "shared/roost/serve/metrics.py",
    "shared/roost/util/metrics.py",
    "shared/roost/util/state/common.py",
)


def modules_under(*folders):
    """Return the Python files under these folders, except those that `make protos` generates."""
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*.py"))
    return sorted(path for path in paths if "_pb2" not in path.name)


def classes_in(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]


@pytest.fixture(scope="module")
def source():
    """Return the syntax tree of each module of the source, by its path in the repository."""
    paths = modules_under("shared", "services")
    assert paths
    return {str(path.relative_to(ROOT)): ast.parse(path.read_bytes()) for path in paths}


def test_no_folder_has_too_many_modules():
    counts = Counter(path.parent for path in modules_under("shared", "services", "tests"))
    assert not [folder for folder, count in counts.items() if count > MAX_MODULES_PER_FOLDER]


def test_no_class_name_is_defined_twice(source):
    paths_by_name = defaultdict(list)
    for path, tree in source.items():
        if path.startswith(NAMED_BY_RAY):
            continue
        for node in classes_in(tree):
            paths_by_name[node.name].append(path)
    assert not {name: paths for name, paths in paths_by_name.items() if len(paths) > 1}


def test_every_module_has_a_docstring(source):
    assert not [path for path, tree in source.items() if not ast.get_docstring(tree)]


def test_every_class_has_a_docstring(source):
    undocumented = []
    for path, tree in source.items():
        for node in classes_in(tree):
            if not ast.get_docstring(node):
                undocumented.append(f"{path}: {node.name}")
    assert not undocumented
