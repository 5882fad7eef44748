"""Imports point down: from the tests to the benchmarks, the catalog, the ops and the reference."""

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# None imports from one that comes after it.
LAYERS = ["fastctr.reference", "fastctr.ops", "fastctr._catalog", "fastctr.bench", "benchmarks", "tests"]


def imported_by(path: Path) -> Iterator[str]:
    package = ".".join(path.parent.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_imports_none_above_it(layer: str) -> None:
    above = tuple(f"{name}." for name in LAYERS[LAYERS.index(layer) + 1 :])
    paths = list(ROOT.joinpath(*layer.split(".")).rglob("*.py"))
    assert paths
    assert [(p.name, name) for p in paths for name in imported_by(p) if f"{name}.".startswith(above)] == []
