from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._row import Row, at
from ._tensors import normal, pair_count, pair_fields


def inputs(
    batch: int,
    fields: int,
    dim: int,
    rows: int,
    values: bool = False,
    mixed: bool = False,
    split: bool = False,
) -> dict[str, Any]:
    """Each field has its own skewed share of the ids. `split` makes the table a list.

    `mixed` is the general case: ids that fields share, one to three slots a field, and pairs in no order,
    with repeats and i = j.
    """
    slots = [1 + field % 3 for field in range(fields)] if mixed else None
    skewed, share = torch.rand(batch, sum(slots) if slots else fields) ** 4, max(rows // fields, 1)
    ids = (skewed * rows).long() if mixed else ((skewed * share).long() + torch.arange(fields) * share) % rows
    pair = torch.arange(2 * fields + 1)
    return {
        "table": [normal(rows, dim) for _ in range(fields)] if split else normal(rows, fields, dim),
        "ids": ids,
        "values": normal(*ids.shape) if values else None,
        "pairs": torch.stack([pair * 7, pair * pair // 3]) % fields if mixed else None,
        "slots": slots,
    }


def flops(batch: int, fields: int, dim: int, **_: Any) -> float:
    return 6 * batch * pair_count(fields) * dim


def usual(
    table: Tensor | Sequence[Tensor],
    ids: Tensor,
    values: Tensor | None = None,
    pairs: Tensor | None = None,
    slots: Sequence[int] | None = None,
) -> Tensor:
    if isinstance(table, Tensor):
        e = functional.embedding(ids, table.flatten(1)).unflatten(2, table.shape[1:])
    else:
        e = torch.stack([functional.embedding(ids, column) for column in table], 2)
    e = e if values is None else e * values[:, :, None, None]
    e = e if slots is None else torch.stack([field.sum(1) for field in e.split(list(slots), 1)], 1)
    i, j = pair_fields(e) if pairs is None else pairs
    return (e[:, i, j] * e[:, j, i]).sum(2)


def tuned(
    table: Tensor | Sequence[Tensor],
    ids: Tensor,
    values: Tensor | None = None,
    pairs: Tensor | None = None,
    slots: Sequence[int] | None = None,
) -> Tensor:
    """Looks up only the vectors that the pairs use, where each is one row of one table."""
    if slots is not None or not isinstance(table, Tensor):
        return usual(table, ids, values, pairs, slots)
    _, fields, dim = table.shape
    i, j = pair_fields(ids) if pairs is None else pairs
    rows = torch.stack([ids[:, i] * fields + j, ids[:, j] * fields + i]).flatten()
    left, right = table.flatten(0, 1).index_select(0, rows).view(2, len(ids), len(i), dim)
    products = (left * right).sum(2)
    return products if values is None else products * values[:, i] * values[:, j]


ROW = Row(
    "field_aware_inner",
    models="FFM, ONN",
    inputs=inputs,
    flops=flops,
    usual=usual,
    tuned=tuned,
    configs=[at(4096, 39, 4, rows=39_000)],
    options=[{}, {"split": True}, {"values": True}, {"values": True, "mixed": True}],
    edges=[
        at(20, 4, 5, rows=1),
        at(257, 2, 4, rows=2),  # a row's run of lookups crosses a block
        at(33, 5, 3, rows=4000),  # most rows are never looked up
        at(19, 39, 4, rows=390),
        at(9, 10, 8, rows=30),
    ],
    long_sums=[at(4, 4, 40_000, rows=8)],
    cuda_kernels=[{"batch": 9, "dim": 4}, {"batch": 9, "dim": 3}],
)
