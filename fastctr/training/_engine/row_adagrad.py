"""Adagrad for embedding tables."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class RowAdagrad(torch.optim.Optimizer):
    """torch's Adagrad, with a sum that starts above 0 and no eps. A sparse step builds no sparse tensor."""

    def __init__(self, tables: Iterable[Tensor], lr: float, first_sum: float) -> None:
        super().__init__(tables, {"lr": lr})
        for table in self.param_groups[0]["params"]:
            self.state[table]["sum"] = torch.full_like(table, first_sum)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for table in group["params"]:
            gradient, sums = table.grad, self.state[table]["sum"]
            if gradient is None:
                continue
            if not gradient.is_sparse:
                table.addcdiv_(gradient, sums.addcmul_(gradient, gradient).sqrt(), value=-group["lr"])
                continue
            gradient = gradient.coalesce()
            rows, values = gradient.indices()[0], gradient.values()
            own_sums = sums.index_select(0, rows).addcmul_(values, values)
            sums.index_copy_(0, rows, own_sums)
            moved = table.index_select(0, rows).addcdiv_(values, own_sums.sqrt_(), value=-group["lr"])
            table.index_copy_(0, rows, moved)
