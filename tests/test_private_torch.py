"""fastctr/_torch.py lists all that the package uses of torch's private interface."""

import ast
import re
from pathlib import Path

import torch

from fastctr import _torch

PACKAGE = Path(_torch.__file__).parent


def private_names(path):
    """Those that a file reaches through torch, and private members of tensors and modules."""
    members = {*dir(torch.Tensor), *dir(torch.nn.Module())} - {"_apply", "_parameters"}  # we have our own
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
            yield from (name for name in names if re.match(r"torch\b.*\._[^_]", name))
        elif isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
            is_torchs = ast.unparse(node).startswith(("torch.", "nn.", "forward_ad."))
            if is_torchs or node.attr in members:
                yield node.attr


def test_this_torch_has_them_all():
    assert _torch.missing() == []


def test_what_a_release_lacks_is_named(monkeypatch):
    monkeypatch.delattr(torch._C._functorch, "unwrap_if_dead")
    monkeypatch.setattr(_torch, "OF_MODULES", ("_buffers", "_gone"))
    assert _torch.missing() == ["torch._C._functorch.unwrap_if_dead", "torch.nn.Module()._gone"]


def test_no_other_file_uses_any():
    others = set(PACKAGE.rglob("*.py")) - {Path(_torch.__file__)}
    assert [(path.name, name) for path in others for name in private_names(path)] == []


def test_all_that_the_file_uses_are_listed():
    listed = {part for path in (*_torch.PRIVATE, *_torch.OF_MODULES) for part in path.split(".")}
    assert {name.rpartition(".")[2] for name in private_names(Path(_torch.__file__))} <= listed
