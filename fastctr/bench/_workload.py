"""The tensors of one case, the calls that are timed on them, and the check against the reference."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._catalog import Function
from ._cases import Case

_SLICE = 256  # samples that the reference takes at once, so that the check fits wherever the op does
_KINK = 5e-3  # one ReLU input that rounds across zero moves a gradient by about 1e-3


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among the values, those in lists included, in order."""
    items = (item for value in values for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, Tensor)]


def _with_tensors(arguments: dict[str, Any], tensors: Iterable[Tensor]) -> dict[str, Any]:
    supply = iter(tensors)

    def swap(value: Any) -> Any:
        if isinstance(value, list):
            return [swap(item) for item in value]
        return next(supply) if isinstance(value, Tensor) else value

    return {name: swap(value) for name, value in arguments.items()}


def _leaf(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    if not tensor.is_floating_point():
        return tensor.to(device)
    return tensor.detach().to(device, dtype).requires_grad_()


def _outputs(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _step(
    function: Function, arguments: dict[str, Any], leaves: list[Tensor], upstream: list[Tensor]
) -> list[Tensor]:
    outputs = _outputs(function(**arguments))
    return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]


def _distance(got: Tensor, exact: Tensor) -> float:
    """The relative error by norm. A wrong shape or a NaN is infinitely far."""
    if got.shape != exact.shape:
        return torch.inf
    error = (got.detach().to_dense().double() - exact).norm() / exact.norm().clamp(min=1e-100)
    return error.nan_to_num(torch.inf, torch.inf).item()


class Workload:
    """A case's seeded arguments and incoming gradients. Every floating-point argument gets a gradient."""

    def __init__(self, case: Case, device: torch.device, dtype: torch.dtype, tf32: bool = False) -> None:
        self.case, self.device, self.dtype, self.tf32 = case, device, dtype, tf32
        torch.manual_seed(0)
        drawn = case.row.inputs(**case.config)
        self.tensors = [_leaf(tensor, device, dtype) for tensor in _tensors(drawn.values())]
        self.leaves = [tensor for tensor in self.tensors if tensor.requires_grad]
        self.arguments = _with_tensors(drawn, self.tensors)
        with torch.no_grad():
            self.upstream = [torch.randn_like(out) for out in _outputs(case.row.op(**self.arguments))]

    def forward(self, function: Function) -> Callable[[], Any]:
        """The forward alone, for the caller to run under `torch.no_grad()`."""
        return partial(function, **self.arguments)

    def step(self, function: Function) -> Callable[[], list[Tensor]]:
        """Forward plus backward, which gives the outputs and the gradients."""
        return partial(_step, function, self.arguments, self.leaves, self.upstream)

    def least_bytes(self) -> int:
        """A step reads the inputs twice and the incoming gradient once, and writes each result once."""
        read = sum(tensor.nbytes for tensor in self.tensors)
        return 2 * read + sum(leaf.nbytes for leaf in self.leaves) + 2 * sum(t.nbytes for t in self.upstream)

    def check(self, function: Function) -> tuple[float, bool]:
        """The worst error of the output and gradients against float64, and whether it is only rounding."""
        exact, count = self._reference(torch.float64), len(self.upstream)
        with torch.no_grad():
            inferred = _outputs(self.forward(function)())
        results = [*inferred, *self.step(function)()]
        errors = [_distance(got, want) for got, want in zip(results, exact[:count] + exact, strict=True)]

        tolerance = self._tolerance()
        of_gradients = max(tolerance, _KINK) if self.case.row.kinked(self.case.config) else tolerance
        allowed = [tolerance] * (2 * count) + [of_gradients] * len(self.leaves)
        if any(error > bound for error, bound in zip(errors, allowed, strict=True)):
            plain = list(map(_distance, self._reference(self.dtype), exact))
            allowed = [
                max(bound, 3 * error) for bound, error in zip(allowed, plain[:count] + plain, strict=True)
            ]
        right = all(
            error <= bound and error < torch.inf for error, bound in zip(errors, allowed, strict=True)
        )
        return max(errors), right

    def _tolerance(self) -> float:
        if self.dtype == torch.float32 and self.tf32:
            return 2 * torch.finfo(torch.float16).eps  # TF32 has float16's precision
        return torch.finfo(self.dtype).eps * (2 if self.dtype.itemsize == 2 else 100)

    def _reference(self, dtype: torch.dtype) -> list[Tensor]:
        """The reference's output and gradients, run in `dtype` on a slice of the batch at a time."""
        row = self.case.row
        single = _tensors(row.inputs(**self.case.config | {"batch": 1}).values())
        batched = [one.shape != tensor.shape for one, tensor in zip(single, self.tensors, strict=True)]
        totals = [torch.zeros_like(t, dtype=torch.float64) for t in (*self.upstream, *self.leaves)]
        sliced = [True] * len(self.upstream)
        sliced += [b for b, t in zip(batched, self.tensors, strict=True) if t.requires_grad]
        for start in range(0, len(self.upstream[0]), _SLICE):
            rows = slice(start, start + _SLICE)
            parts = [
                _leaf(t[rows] if b else t, self.device, dtype)
                for t, b in zip(self.tensors, batched, strict=True)
            ]
            leaves = [part for part in parts if part.requires_grad]
            upstream = [grad[rows].to(dtype) for grad in self.upstream]
            results = _step(row.reference, _with_tensors(self.arguments, parts), leaves, upstream)
            for total, result, by_rows in zip(totals, results, sliced, strict=True):
                (total[rows] if by_rows else total).add_(result.detach())
        return totals
