"""Each folder of the package imports only from those above it in the architecture's table."""

import ast
import re
from pathlib import Path

import jaxtyping
import numpy as np
import pytest

from neurocoord_jax.system.links import with_leader_row

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "neurocoord_jax"
LAYERS = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs" / "architecture.md").read_text(), re.M)
EXCEPTIONS = {("__main__.py", "cli"), ("presentable.py", "analysis")}


def imported_folders(path):
    """Those that a module imports from, in functions and for type checking too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("neurocoord_jax."))


def rank(name):
    """The modules beside the folders lie above them all."""
    return LAYERS.index(name) if name in LAYERS else -1


def test_the_table_lists_every_folder():
    assert sorted(LAYERS) == sorted(path.parent.name for path in PACKAGE.glob("*/__init__.py"))


def test_imports_go_one_way():
    upward = {
        (path.relative_to(PACKAGE).as_posix(), folder)
        for path in PACKAGE.rglob("*.py")
        for folder in imported_folders(path)
        if rank(folder) > rank(path.relative_to(PACKAGE).parts[0])
    }
    assert upward == EXCEPTIONS


def test_the_tests_hold_calls_to_their_annotated_shapes():
    assert with_leader_row(np.ones((2, 3))).shape == (3, 3)
    with pytest.raises(jaxtyping.TypeCheckError):
        with_leader_row(np.ones((2, 3), int))
