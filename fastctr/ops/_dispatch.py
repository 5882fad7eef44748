"""The one wrapper behind every op: autocast, the choice between kernel and reference, autograd and fakes.

csrc/ops/op.h gives the calling convention of the dispatcher ops. Torch's private calls stay in this file.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._library import HAS_CUDA

Arguments = Sequence[Any]
ShapeRule = Callable[..., list[list[int]]]

_library = torch.library.Library("fastctr", "FRAGMENT")
_warned_devices: set[str] = set()


class _Mode(threading.local):
    def __init__(self) -> None:
        self.reference = False  # a class-level default would hide the flag from torch.compile's guards


_mode = _Mode()


@contextmanager
def use_reference(enabled: bool = True) -> Iterator[None]:
    """Run every op that this thread calls on `fastctr.reference`, and so its backward too."""
    previous, _mode.reference = _mode.reference, enabled
    try:
        yield
    finally:
        _mode.reference = previous


def _tensors(args: Arguments) -> list[Tensor]:
    """The tensors among the arguments, those in lists included, in order."""
    found = []
    for arg in args:
        if isinstance(arg, Tensor):
            found.append(arg)
        elif isinstance(arg, list):
            found += _tensors(arg)
    return found


def _replace(args: Arguments, values: Iterator[Any], kind: type = Tensor) -> list[Any]:
    """The arguments with each one of `kind` replaced by the next of `values`."""
    replaced = list(args)
    for place, arg in enumerate(args):
        if isinstance(arg, kind):
            replaced[place] = next(values)
        elif isinstance(arg, list):
            replaced[place] = _replace(arg, values, kind)
    return replaced


def _autocast(tensors: list[Tensor], device_type: str) -> list[Tensor]:
    if not _autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return [t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]


def _autocast_enabled(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def _transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is at work. The kernels have rules for neither."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _lacks_kernels(tensor: Tensor) -> bool:
    if tensor.is_cpu or tensor.is_meta or (HAS_CUDA and tensor.is_cuda):
        return False
    device = tensor.device.type
    if not torch.compiler.is_compiling() and device not in _warned_devices:
        _warned_devices.add(device)
        warnings.warn(f"this build of fastctr has no {device} kernels: running the reference", stacklevel=4)
    return True


class FusedOp:
    """`fastctr::name` and `fastctr::name_backward`, called as one differentiable function.

    The three functions take the dispatcher op's arguments. `reference` computes the result. `shapes` checks
    the arguments and gives the shapes of the result and of the tensors saved for the backward. `grad_shapes`
    is for an op that returns some gradient in a shape that only broadcasts to its input's.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Tensor],
        shapes: ShapeRule,
        grad_shapes: ShapeRule | None = None,
    ) -> None:
        self.forward = getattr(torch.ops.fastctr, name).default
        self.backward = getattr(torch.ops.fastctr, f"{name}_backward").default
        self.reference, self.shapes, self.grad_shapes = reference, shapes, grad_shapes
        self.node = type(name.title().replace("_", ""), (_Node,), {})  # names the grad_fn
        torch.library.register_fake(self.forward, self._fake_forward, lib=_library)
        torch.library.register_fake(self.backward, self._fake_backward, lib=_library)
        _library.impl(name, self._autograd_kernel, "Autograd")

    def __call__(self, *args: Any) -> Tensor:
        tensors = _tensors(args)
        if not tensors:  # torch.fx proxies, or a mistake that the dispatcher will name
            return self.forward(*args)[0]
        if torch._C._is_any_autocast_enabled():
            tensors = _autocast(tensors, tensors[0].device.type)
            args = tuple(_replace(args, iter(tensors)))
        tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if (
            _mode.reference
            or _transformed()
            or _lacks_kernels(tensors[0])
            or (tracing and torch.onnx.is_in_onnx_export())
        ):
            return self.run_reference(args)
        if tracing:
            return self.forward(*args)[0]
        return self._run_kernel(args, tensors)[0]

    def run_reference(self, args: Arguments) -> Tensor:
        self.shapes(*args)
        device_type = _tensors(args)[0].device.type
        if not _autocast_enabled(device_type):
            return self.reference(*args)
        with torch.autocast(device_type, enabled=False):  # the arguments are cast already
            return self.reference(*args)

    def _run_kernel(self, args: Arguments, tensors: list[Tensor]) -> Sequence[Tensor]:
        if torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
            return self.node.apply(self, args, *tensors)  # type: ignore[attr-defined]
        with torch._C._AutoDispatchBelowAutograd():
            return self.forward(*args)

    def _autograd_kernel(self, *args: Any) -> list[Tensor]:
        """Serves calls that come through the dispatcher: from the compiler, or from an exported module."""
        if forward_ad._current_level >= 0 and any(
            forward_ad.unpack_dual(t).tangent is not None for t in _tensors(args)
        ):
            raise NotImplementedError(
                f"forward-mode AD works through fastctr.ops, not through {self.forward}"
            )
        return list(self._run_kernel(args, _tensors(args)))

    def _fake_forward(self, *args: Any) -> list[Tensor]:
        return [_tensors(args)[0].new_empty(shape) for shape in self.shapes(*args)]

    def _fake_backward(self, grad: Tensor, *rest: Any) -> list[Tensor]:
        *args, _saved, wanted = rest
        shapes = self.grad_shapes(*args) if self.grad_shapes else [list(t.shape) for t in _tensors(args)]
        return [grad.new_empty(shape) for shape, want in zip(shapes, wanted, strict=True) if want]


class _Slot:
    """Holds a tensor's place among the arguments, so that only `save_for_backward` keeps it alive."""


class _Node(torch.autograd.Function):
    """An op in the autograd graph. `register_autograd` builds the like at several times the cost a call."""

    @staticmethod
    def forward(ctx: Any, op: FusedOp, args: Arguments, *tensors: Tensor) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            result, *saved = op.forward(*args)
        ctx.op, ctx.slots = op, _replace(args, iter(_Slot, None))
        ctx.save_for_backward(*tensors, *saved)
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)
        return result, *saved

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        op, wanted = ctx.op, ctx.needs_input_grad[2:]
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        kept = ctx.saved_tensors
        tensors, saved = kept[: len(wanted)], kept[len(wanted) :]
        args = _replace(ctx.slots, iter(tensors), _Slot)
        if torch.is_grad_enabled() or _transformed() or torch._C._functorch.is_legacy_batchedtensor(grad):
            grads = iter(_reference_gradients(op, args, wanted, grad))
        else:
            with torch._C._AutoDispatchBelowAutograd():
                grads = iter(op.backward(grad, *args, saved, wanted))
        if op.grad_shapes:
            return (
                None,
                None,
                *(next(grads).expand_as(t) if w else None for t, w in zip(tensors, wanted, strict=True)),
            )
        return None, None, *(next(grads) if want else None for want in wanted)


def _reference_gradients(
    op: FusedOp, args: Arguments, wanted: Sequence[bool], grad: Tensor
) -> Sequence[Tensor]:
    """The wanted gradients, differentiable in turn.

    `torch.func.vjp` keeps the arguments apart, where `autograd.grad` would count a repeated tensor twice.
    """
    tensors = _tensors(args)

    def of_wanted(*primals: Tensor) -> Tensor:
        chosen = iter(primals)
        merged = (next(chosen) if want else t for t, want in zip(tensors, wanted, strict=True))
        return op.run_reference(_replace(args, merged))

    return torch.func.vjp(of_wanted, *(t for t, want in zip(tensors, wanted, strict=True) if want))[1](grad)
