"""Adam whose step does not grow with the embedding tables."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from ..._torch import entries, entry_count
from ...ops import _devices, _first_call
from ...ops._dispatch import _call_kernel, _is_recorded, _mode
from ...ops._step.eager import in_huge_pages

_MOMENTS = ("exp_avg", "exp_avg_sq")
_UNSUPPORTED = ("weight_decay", "amsgrad", "maximize")  # a group's options or Adam's saved state may set them

_sound: dict[
    tuple[torch.device, torch.dtype], bool
] = {}  # what the first step on each GPU found of the kernel


class LazyAdam(torch.optim.Optimizer):
    """Adam for a whole model: torch's fused Adam for dense gradients, and for sparse ones only their rows.

    A row that is not in the batch keeps its weights and its moments, where dense Adam would go on moving it,
    so with sparse gradients this is another optimiser: that of `torch.optim.SparseAdam`, with `eps` where
    Adam has it.

    The moments are contiguous whatever the parameter's strides, and float32 for a 16-bit parameter.
    `load_state_dict` also takes the state of `torch.optim.Adam` and of `torch.optim.SparseAdam`.

    On a GPU a step never waits for the device, so after one eager step a CUDA graph can capture it, with the
    `lr` of that moment. That takes contiguous tables, and gradients that are sparse in their rows alone.
    """

    def __init__(
        self, params: ParamsT, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        for name, value in (("lr", lr), ("eps", eps)):
            if not value >= 0:
                raise ValueError(f"LazyAdam: {name} must not be negative, got {value}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"LazyAdam: betas must be two numbers in [0, 1), got {betas}")
        super().__init__(params, {"lr": lr, "betas": tuple(betas), "eps": eps})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # Every check comes before the first update.
        for group in self.param_groups:
            for name in _UNSUPPORTED:
                if group.get(name):
                    raise ValueError(f"LazyAdam: {name} is not supported, got {group[name]}")
            for parameter in group["params"]:
                if parameter.grad is not None:
                    _require_no_overlap(parameter)
                    fit_state(self.state[parameter], parameter)
        for group in self.param_groups:
            self._step_group(group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Torch rounds the moments to their parameter's dtype, so they are taken again as they were saved."""
        saved: dict[str, Any] = {}

        def remember(_: object, after_hooks: dict[str, Any]) -> None:
            saved.update(after_hooks)

        def take_moments(_: object) -> None:
            for saved_group, group in zip(saved["param_groups"], self.param_groups, strict=True):
                for key, parameter in zip(saved_group["params"], group["params"], strict=True):
                    if state := saved["state"].get(key):
                        self.state[parameter].update({name: state[name] for name in _MOMENTS})
                        fit_state(self.state[parameter], parameter)

        with (
            self.register_load_state_dict_pre_hook(remember),
            self.register_load_state_dict_post_hook(take_moments, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _step_group(self, group: dict[str, Any]) -> None:
        dense = []
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.grad.is_sparse:
                _step_rows(parameter, parameter.grad, self.state[parameter], group)
            elif parameter.grad is not None:
                dense.append(parameter)
        step_dense(dense, [self.state[parameter] for parameter in dense], group)


def step_dense(parameters: list[Tensor], states: list[dict[str, Tensor]], group: dict[str, Any]) -> None:
    """Adam on those that have a gradient: in one call, but for any that is laid out unlike its moments."""
    weights, grads, fitting = [], [], []
    for parameter, state in zip(parameters, states, strict=True):
        if parameter.grad is None:
            continue
        if parameter.is_contiguous() and parameter.dtype == state["exp_avg"].dtype:
            weights.append(parameter)
            grads.append(parameter.grad)
            fitting.append(state)
        else:
            copy = _like_moments(parameter, parameter)
            _fused_adam([copy], [parameter.grad], [state], group)
            parameter.copy_(copy)
    if weights:
        _fused_adam(weights, grads, fitting, group)


def _moment_dtype(parameter: Tensor) -> torch.dtype:
    """float16 cannot hold the square of a small gradient, nor bfloat16 a decay by a thousandth."""
    return torch.float32 if parameter.element_size() < 4 else parameter.dtype


def _like_moments(tensor: Tensor, parameter: Tensor) -> Tensor:
    """`tensor` with the device, dtype and layout of the parameter's moments. It is copied only if need be."""
    dtype = _moment_dtype(parameter)
    if tensor.dtype == dtype and tensor.device == parameter.device and tensor.is_contiguous():
        return tensor
    return tensor.to(parameter.device, dtype, copy=True, memory_format=torch.contiguous_format)


def _require_no_overlap(parameter: Tensor) -> None:
    """Each axis must step past all that the axes of smaller stride reach."""
    if parameter.is_contiguous():
        return
    reach = 0
    for stride, size in sorted(zip(parameter.stride(), parameter.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(
                f"LazyAdam: a parameter must not overlap itself, got shape {list(parameter.shape)} "
                f"with strides {list(parameter.stride())}: clone it"
            )
        reach += stride * (size - 1)


def fit_state(state: dict[str, Any], parameter: Tensor) -> None:
    """Starts the state, or suits it to the parameter after a load, or after the model was cast or moved."""
    if not state:
        state["step"] = 0
        for name in _MOMENTS:
            state[name] = in_huge_pages(
                parameter.new_empty(parameter.shape, dtype=_moment_dtype(parameter))
            ).zero_()
    state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=parameter.device)
    for name in _MOMENTS:
        if state[name].shape != parameter.shape:
            raise ValueError(
                f"LazyAdam: {name} must be {list(parameter.shape)} like its parameter, "
                f"got {list(state[name].shape)}"
            )
        state[name] = _like_moments(state[name], parameter)


def _fused_adam(
    weights: list[Tensor], grads: list[Tensor], states: list[dict[str, Tensor]], group: dict[str, Any]
) -> None:
    """The fused kernel walks memory and ignores strides, so all four tensors must be laid out alike."""
    adam(
        weights,
        [_like_moments(grad, weight) for grad, weight in zip(grads, weights, strict=True)],
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [],
        [state["step"] for state in states],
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
    state["step"].add_(1)
    if entry_count(grad) == 0:
        return
    fits = table.is_contiguous() and grad.sparse_dim() == 1 and grad.dtype == table.dtype
    by_kernel = fits and not _mode.reference and _has_kernel(table)
    (_update_by_kernel if by_kernel else _update_by_indexing)(table, grad, state, group)


def _update_by_kernel(table: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    matrices = [t.view(len(table), -1) for t in (table, state["exp_avg"], state["exp_avg_sq"])]
    rows, values = entries(grad)
    values = values.reshape(len(rows), -1)
    settings = map(float, (group["lr"], *group["betas"], group["eps"]))
    _call_kernel(torch.ops.fastctr.lazy_adam_, *matrices, rows, values, state["step"], *settings)
    torch.autograd.graph.increment_version(table)


def _update_by_indexing(table: Tensor, grad: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    step, eps = float(state["step"]), group["eps"]
    beta1, beta2 = map(float, group["betas"])
    step_size, root_scale = float(group["lr"]) / (1 - beta1**step), (1 - beta2**step) ** -0.5
    updated = [table, state["exp_avg"], state["exp_avg_sq"]]
    grad = grad.to(_moment_dtype(table)).coalesce()
    index, g = tuple(grad.indices()), grad.values()
    weights, mean, square = (t[index].to(g.dtype) for t in updated)
    mean.lerp_(g, 1 - beta1)
    square.lerp_(g * g, 1 - beta2)
    weights.addcdiv_(mean, square.sqrt().mul_(root_scale).add_(eps), value=-step_size)
    for tensor, new in zip(updated, (weights, mean, square), strict=True):
        tensor[index] = new.to(tensor.dtype)


def _has_kernel(table: Tensor) -> bool:
    """As for an op, the first eager use on an untested kind of GPU compares the kernel with PyTorch."""
    key = device, dtype = table.device, table.dtype
    if _devices.on_host(table):
        return table.is_cpu
    if dtype not in _first_call.TOLERANCES or _devices.lacks_kernels(device):
        return False
    if key not in _sound and not _is_recorded(table):
        steps = partial(_sample_step, _update_by_kernel), partial(_sample_step, _update_by_indexing)
        fault = None if _first_call.has_passed(device) else _first_call.find_fault(_samples, *steps, *key)
        _sound[key] = fault is None
        if fault:
            warnings.warn(
                f"fastctr's LazyAdam kernel differs from the reference in {dtype} on {device}: {fault}. "
                "Plain PyTorch runs in its place.",
                stacklevel=2,
            )
    return _sound.get(key, True)


def _samples(draw: _first_call.Draw, tf32: bool) -> list[Sequence[Tensor]]:
    """A table, and more gradients for it than one of the kernel's segments holds."""
    rows, count = _first_call.BATCH, 3 * _first_call.BATCH
    return [(draw(rows, _first_call.DIM), draw.indices(rows, 1, count), draw(count, _first_call.DIM))]


def _sample_step(update: Callable[..., None], args: Sequence[Tensor], _: _first_call.Draw) -> list[Tensor]:
    table, rows, values = args
    state: dict[str, Tensor] = {}
    fit_state(state, table)
    state["step"].add_(2)
    grad = torch.sparse_coo_tensor(rows, values, table.shape, check_invariants=False)
    update(table, grad, state, {"lr": 0.5, "betas": (0.9, 0.999), "eps": 1e-8})
    return [table, state["exp_avg"], state["exp_avg_sq"]]
