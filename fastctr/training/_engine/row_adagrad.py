"""Adagrad for embedding tables."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...ops._dispatch import _call_kernel, _mode
from ...ops._step.eager import in_huge_pages, on_kernels


class RowAdagrad(torch.optim.Optimizer):
    """torch's Adagrad, with a sum that starts above 0 and no eps. On the CPU, a sparse step is one kernel."""

    def __init__(self, tables: Iterable[Tensor], lr: float, first_sum: float) -> None:
        super().__init__(tables, {"lr": lr})
        for table in self.param_groups[0]["params"]:
            self.state[table]["sum"] = in_huge_pages(table.new_empty(table.shape)).fill_(first_sum)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for table in group["params"]:
            gradient, sums = table.grad, self.state[table]["sum"]
            if gradient is None:
                continue
            if not gradient.is_sparse:
                table.addcdiv_(gradient, sums.addcmul_(gradient, gradient).sqrt(), value=-group["lr"])
            elif on_kernels(table) and table.is_contiguous() and not _mode.reference:
                _step_by_kernel(table, sums, gradient, group["lr"])
            else:
                _step_by_indexing(table, sums, gradient.coalesce(), group["lr"])


def _step_by_kernel(table: Tensor, sums: Tensor, gradient: Tensor, lr: float) -> None:
    matrices = (each.flatten(1) for each in (table, sums))
    rows, values = gradient._indices()[0], gradient._values().flatten(1)
    _call_kernel(torch.ops.fastctr.row_adagrad_, *matrices, rows, values, lr)
    torch.autograd.graph.increment_version(table)


def _step_by_indexing(table: Tensor, sums: Tensor, gradient: Tensor, lr: float) -> None:
    rows, values = gradient.indices()[0], gradient.values()
    own_sums = sums.index_select(0, rows).addcmul_(values, values)
    sums.index_copy_(0, rows, own_sums)
    table.index_copy_(0, rows, table.index_select(0, rows).addcdiv_(values, own_sums.sqrt_(), value=-lr))
