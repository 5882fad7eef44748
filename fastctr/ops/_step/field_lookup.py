"""A CTR model's lookup in one pass: it checks the ids, scales the rows and sums each field's slots."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import _call_kernel
from .rows import summed_rows


class Layout(NamedTuple):
    """Each slot's first and last row of the table, [S] twice, and how many slots each field has."""

    starts: Tensor
    lasts: Tensor
    slots: Sequence[int]


def field_lookup(table: Tensor, ids: Tensor, values: Tensor | None, layout: Layout, sparse: bool) -> Tensor:
    """table [V,W], and ids and values [B,S] -> [B,F,W]. An id outside its field raises an IndexError."""
    if torch.is_grad_enabled():
        return _FieldLookup.apply(table, ids, values, layout, sparse)
    return _looked_up(table, ids, values, layout)[0]


def _looked_up(table: Tensor, ids: Tensor, values: Tensor | None, layout: Layout) -> tuple[Tensor, Tensor]:
    rows = ids.new_empty(ids.shape)
    (sums,) = _call_kernel(torch.ops.fastctr.field_lookup, table, ids, values, *layout, rows)
    return sums, rows


class _FieldLookup(torch.autograd.Function):
    """With one slot a field and no values, a sparse gradient is the incoming one as it stands."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, ids: Tensor, values: Tensor | None, layout: Layout, sparse: bool
    ) -> Tensor:
        sums, rows = _looked_up(table, ids, values, layout)
        ctx.shape, ctx.slots, ctx.sparse = table.shape, layout.slots, sparse
        ctx.save_for_backward(rows, values, table if ctx.needs_input_grad[2] else None)
        return sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, values, table = ctx.saved_tensors
        if len(ctx.slots) == 1:
            grad = grad.expand(*rows.shape, -1)
        elif len(ctx.slots) < rows.shape[1]:
            fields = [field for field, count in enumerate(ctx.slots) for _ in range(count)]
            grad = grad.index_select(1, rows.new_tensor(fields))
        grad_table = grad_values = None
        if table is not None:
            grad_values = (grad * table[rows]).sum(2)
        if ctx.needs_input_grad[0]:
            listed = (grad if values is None else grad * values[..., None]).reshape(-1, ctx.shape[1])
            if ctx.sparse:
                grad_table = torch.sparse_coo_tensor(
                    rows.view(1, -1), listed, ctx.shape, check_invariants=False
                )
            else:
                grad_table = summed_rows(ctx.shape[0], rows.view(-1), listed)
        return grad_table, None, grad_values, None, None
