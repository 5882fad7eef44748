"""The first example of each page on building models runs as it is written."""

import re
from pathlib import Path

import torch

from fastctr.models.blocks import WithoutTables

DOCS = Path(__file__).parents[2] / "docs"


def run_first_example(page):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1], names)
    return names


def test_your_own_model():
    names = run_first_example("own-model.md")
    assert names["logits"].shape == (1,)
    model = names["MyModel"]([5, 6, 7], num_dense=2, sparse=True)
    model(torch.tensor([[4, 5, 6]]), None, torch.ones(1, 2)).sum().backward()
    assert [p for p in model.parameters() if p.grad.is_sparse] == list(model.embedding_parameters())
    assert WithoutTables(names["MyModel"], [5, 6])(torch.ones(3, 2, 8), torch.ones(3, 2)).shape == (3,)


def test_large_tables():
    assert run_first_example("large-tables.md")["logits"].shape == (64,)
