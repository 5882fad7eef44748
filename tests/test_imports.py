"""Imports point down, with no cycle."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import fastctr

ROOT = Path(fastctr.__file__).parent
# Each may import those after it.
PACKAGE = ["cli", "bench", "training", "data", "models", "nn", "ops", "reference"]
TRAINER = ["_commands", "_tasks", "_engine", "_store", "_pcrec"]


def imports():
    """For each module, those of the package that it imports, inside functions too."""
    paths = {
        ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path
        for path in [*ROOT.rglob("*.py"), *ROOT.glob("*.pyi")]
    }
    found = {}
    for name, path in paths.items():
        found[name] = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                for alias in node.names:
                    named = [
                        f"{base}.{alias.name}",
                        f"{base}.{alias.name}.__init__",
                        base,
                        f"{base}.__init__",
                    ]
                    found[name].add(next(each for each in named if each in paths))
    return found


def test_there_is_no_cycle():
    graph = imports()
    assert set(TopologicalSorter(graph).static_order()) == set(graph)


def test_no_layer_imports_one_above_it():
    def rank(name, layers):
        return next((n for n, layer in enumerate(layers) if layer in name.split(".")[1:3]), None)

    upward = [
        (name, target)
        for name, targets in imports().items()
        for target in targets
        for ranks in ([rank(each, layers) for each in (name, target)] for layers in (PACKAGE, TRAINER))
        if None not in ranks and ranks[0] > ranks[1]
    ]
    assert upward == []
