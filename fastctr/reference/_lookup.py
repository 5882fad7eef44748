from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def lookup(table: Tensor, ids: Tensor, sparse: bool) -> Tensor:
    """`functional.embedding`, which itself takes no rows that are matrices, and no second order at B = 0."""
    empty = not torch.jit.is_tracing() and ids.numel() == 0
    if table.dim() == 2 and not empty:
        return functional.embedding(ids, table, sparse=sparse)
    if sparse:
        return _SparseRows.apply(table, ids)
    if empty:
        return table[ids]
    return functional.embedding(ids, table.flatten(1)).unflatten(-1, table.shape[1:])


class _SparseRows(torch.autograd.Function):
    """table[ids], for ids [B,S], with a sparse gradient."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.shape = table.shape
        return table.index_select(0, ids.flatten()).unflatten(0, ids.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        rows = ctx.saved_tensors[0].reshape(1, -1)
        return torch.sparse_coo_tensor(rows, grad.flatten(0, 1), ctx.shape, check_invariants=False), None
