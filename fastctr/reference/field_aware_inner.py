from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._pairs import pair_indices


def field_aware_inner(
    table: Tensor | Sequence[Tensor],
    ids: Tensor,
    values: Tensor | None = None,
    pairs: Tensor | None = None,
    slots: Sequence[int] | None = None,
    sparse: bool = False,
) -> Tensor:
    """v_i v_j <table[ids_i, j], table[ids_j, i]>, by pair: [V,F,D] or F of [V,D], [B,F] twice -> [B,P]."""
    if not isinstance(table, Tensor):
        e = torch.stack([functional.embedding(ids, column, sparse=sparse) for column in table], dim=2)
    elif sparse:
        e = _SparseRows.apply(table, ids)
    else:
        e = functional.embedding(ids, table.flatten(1)).unflatten(2, table.shape[1:])
    if values is not None:
        e = e * values[:, :, None, None]
    if slots is not None:
        e = torch.stack([field.sum(1) for field in e.split(list(slots), dim=1)], dim=1)
    if pairs is None:
        i, j = pair_indices(e.shape[1], e.device)
    else:  # unlike indexing, `index_select` does not count a negative field from the end
        i, j = (torch.arange(e.shape[1], device=e.device).index_select(0, side) for side in pairs)
    return (e[:, i, j] * e[:, j, i]).sum(2).contiguous()


class _SparseRows(torch.autograd.Function):
    """A sparse embedding whose rows are matrices, which `functional.embedding` does not take."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape = table.shape
        return table.index_select(0, ids.flatten()).unflatten(0, ids.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        rows = ctx.saved_tensors[0].reshape(1, -1)
        return torch.sparse_coo_tensor(rows, grad.flatten(0, 1), ctx.shape, check_invariants=False), None
