"""Sums and sorts over the rows that a sparse gradient lists."""

import torch
from torch import Tensor

from ..._torch import entries, entry_count
from .._dispatch import _call_kernel
from .eager import on_kernels


def sort_rows(table: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """On the CPU: the stable order of `rows` [N], each sorted row's rank, and the distinct rows."""
    order, targets, distinct = results = rows.new_empty(3, len(rows))
    _call_kernel(torch.ops.fastctr.sort_rows_, table, rows, results)
    return order, targets, distinct[: int(targets[-1]) + 1 if len(rows) else 0].clone()


def summed_rows(length: int, rows: Tensor, grad: Tensor) -> Tensor:
    """[length,W], with the sum of the gradients [N,W] that are listed for each row."""
    sums = grad.new_zeros(length, grad.shape[1])
    if not on_kernels(grad) or (grad.requires_grad and torch.is_grad_enabled()):
        return sums.index_add(0, rows, grad)
    _call_kernel(torch.ops.fastctr.add_rows_, sums, rows, grad)
    return sums


def coalesced(table: Tensor, grad: Tensor) -> Tensor:
    """`grad.coalesce()`, for the sparse gradient of `table`."""
    if grad.is_coalesced() or grad.sparse_dim() != 1 or not entry_count(grad) or not on_kernels(table):
        return grad.coalesce()
    listed, values = entries(grad)
    order, targets, rows = sort_rows(table, listed)
    places = torch.empty_like(order).scatter_(0, order, targets)
    sums = summed_rows(len(rows), places, values.reshape(len(order), -1))
    return torch.sparse_coo_tensor(
        rows[None], sums.view(-1, *table.shape[1:]), table.shape, is_coalesced=True, check_invariants=False
    )
