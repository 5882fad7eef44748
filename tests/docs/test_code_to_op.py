"""Each row of the table in docs/own-layers.md gives the same numbers both ways."""

import re

import pytest
import torch

from benchmarks.figures import ROOT
from fastctr import ops

TABLE = (ROOT / "docs/own-layers.md").read_text().partition("## From PyTorch code to an op")[2]
ROWS = re.findall(r"^\| (.*?) \| `(.*?)`.*? \| `(.*?)`", TABLE, re.MULTILINE)
B, F, D, K, H = 3, 5, 4, 2, 6
P = F * (F - 1) // 2
SHAPES = {
    "x": (B, F, D),
    "pair_scalars": (P,),
    "pair_matrices": (P, D, D),
    "matrices": (H, D, D),
    "theta": (H, F),
    "hidden": (B, K, D),
    "table": (9, F, D),
    "w": (H, D),
    "b": (H,),
    "h": (H,),
    "flat": (B, D),
    "u": (D,),
    "c": (D,),
    "qkv": (B, F, 3, K, D),
    "query": (B, D),
    "w4": (H, 4 * D),
    "edges": (B, F, F),
    "w_in": (F, D, D),
    "w_out": (F, D, D),
}


def names_of_the_table():
    names = {name: torch.randn(shape, dtype=torch.float64) for name, shape in SHAPES.items()}
    x, (i, j) = names["x"], torch.triu_indices(F, F, 1)
    names |= dict(zip("qkv", names["qkv"].permute(2, 0, 3, 1, 4), strict=True))
    names |= {"i": i, "j": j, "z": x[:, i] * x[:, j], "qs": names["query"][:, None].expand_as(x)}
    names |= {"ids": torch.randint(9, (B, F)), "conv1d": torch.nn.Conv1d(K * F, H, 1, dtype=torch.float64)}
    names |= {"einsum": torch.einsum, "cat": torch.cat, "linear": torch.nn.functional.linear}
    return names | {"D": D, "F": F, "K": K} | {name: getattr(ops, name) for name in ops.__all__}


def test_every_row_is_read():
    assert len(ROWS) == TABLE.count("\n| ") - 1


@pytest.mark.parametrize(("models", "plain", "fused"), ROWS, ids=[row[0] for row in ROWS])
def test_a_row(models, plain, fused):
    names = names_of_the_table()
    torch.testing.assert_close(eval(fused, names), eval(plain, names))
