"""Adam whose step does not grow with the embedding tables."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from ..ops._dispatch import _mode


class LazyAdam(torch.optim.Optimizer):
    """Adam for a whole model: torch's fused Adam for dense gradients, and for sparse ones only their rows.

    A row that is not in the batch keeps its weights and its moments, where dense Adam would go on moving it,
    so with sparse gradients this is another optimiser: that of `torch.optim.SparseAdam`, with `eps` where
    Adam has it.
    """

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        for name, value in (("lr", lr), ("eps", eps)):
            if not value >= 0:
                raise ValueError(f"LazyAdam: {name} must not be negative, got {value}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"LazyAdam: betas must be two numbers in [0, 1), got {betas}")
        # `fused` makes `load_state_dict` put each step count on its parameter's device.
        super().__init__(params, {"lr": lr, "betas": tuple(betas), "eps": eps, "fused": True})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for name in (
                "weight_decay",
                "amsgrad",
                "maximize",
            ):  # from a group's options, or Adam's saved state
                if group.get(name):
                    raise ValueError(f"LazyAdam: {name} is not supported, got {group[name]}")
            dense = []
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self._state_of(parameter)
                if parameter.grad.is_sparse:
                    _step_rows(parameter, parameter.grad, state, group)
                else:
                    dense.append(parameter)
            if dense:
                self._step_dense(dense, group)
        return loss

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        return state

    def _step_dense(self, parameters: list[Any], group: dict[str, Any]) -> None:
        means, squares, steps = (
            [self.state[p][key] for p in parameters] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        adam(
            parameters,
            [p.grad for p in parameters],
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=0.0,
            eps=group["eps"],
            maximize=False,
        )


def _step_rows(table: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    step, (beta1, beta2), eps = float(state["step"].add_(1)), group["betas"], group["eps"]
    step_size, root_scale = float(group["lr"]) / (1 - beta1**step), (1 - beta2**step) ** -0.5
    updated = [table, state["exp_avg"], state["exp_avg_sq"]]
    if grad._nnz() == 0:
        return
    fits = table.is_cpu and grad.sparse_dim() == 1 and all(t.is_contiguous() for t in updated)
    if fits and not _mode.reference:
        rows, values = grad._indices()[0], grad._values().reshape(grad._nnz(), -1)
        matrices = [t.view(len(table), -1) for t in updated]
        torch.ops.fastctr.lazy_adam_(*matrices, rows, values, step_size, beta1, beta2, root_scale, eps)
        torch.autograd.graph.increment_version(table)
        return
    grad = grad.to(torch.promote_types(table.dtype, torch.float32)).coalesce()
    index, g = tuple(grad.indices()), grad.values()
    weights, mean, square = (t[index].to(g.dtype) for t in updated)
    mean.lerp_(g, 1 - beta1)
    square.lerp_(g * g, 1 - beta2)
    weights.addcdiv_(mean, square.sqrt().mul_(root_scale).add_(eps), value=-step_size)
    for tensor, new in zip(updated, (weights, mean, square), strict=True):
        tensor[index] = new.to(tensor.dtype)
