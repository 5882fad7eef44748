"""The optimisers of a default run.

They are not `torch.optim.Optimizer`s, whose first use imports torch's compiler. That takes a second, and the
hooks around each of their steps cost as much as a small model's update.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..._torch import entries
from ...ops._dispatch import _call_kernel, _mode
from ...ops._step.eager import in_huge_pages, on_kernels
from .lazy_adam import fit_state, step_dense


class _Optimizer:
    """As much of torch's interface as the learner and `GradScaler` use."""

    def __init__(self, parameters: Iterable[Tensor], **options: Any) -> None:
        self.parameters = list(parameters)
        self.param_groups = [{"params": self.parameters, **options}]
        self.states: list[dict[str, Tensor]] = [{} for _ in self.parameters]

    def state_dict(self) -> dict[str, Any]:
        return {"lr": self.param_groups[0]["lr"], "states": self.states}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.param_groups[0]["lr"] = saved["lr"]
        for state, tensors in zip(self.states, saved["states"], strict=True):
            for name, tensor in tensors.items():
                state[name].copy_(tensor)


class DenseAdam(_Optimizer):
    """torch's fused Adam at its defaults."""

    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, lr=lr, betas=(0.9, 0.999), eps=1e-8)
        for parameter, state in zip(self.parameters, self.states, strict=True):
            fit_state(state, parameter)

    @torch.no_grad()
    def step(self) -> None:
        step_dense(self.parameters, self.states, self.param_groups[0])


class RowAdagrad(_Optimizer):
    """torch's Adagrad, with a sum that starts above 0 and no eps. On the CPU, a sparse step is one kernel."""

    def __init__(self, tables: Iterable[Tensor], lr: float, first_sum: float) -> None:
        super().__init__(tables, lr=lr)
        for table, state in zip(self.parameters, self.states, strict=True):
            state["sum"] = in_huge_pages(table.new_empty(table.shape)).fill_(first_sum)

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for table, state in zip(self.parameters, self.states, strict=True):
            gradient, sums = table.grad, state["sum"]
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
    rows, values = entries(gradient)
    _call_kernel(torch.ops.fastctr.row_adagrad_, *matrices, rows, values.flatten(1), lr)
    torch.autograd.graph.increment_version(table)


def _step_by_indexing(table: Tensor, sums: Tensor, gradient: Tensor, lr: float) -> None:
    rows, values = gradient.indices()[0], gradient.values()
    own_sums = sums.index_select(0, rows).addcmul_(values, values)
    sums.index_copy_(0, rows, own_sums)
    table.index_copy_(0, rows, table.index_select(0, rows).addcdiv_(values, own_sums.sqrt_(), value=-lr))
