"""The one wrapper behind every op: autocast, the choice between kernel and reference, autograd and fakes.

csrc/ops/op.h gives the calling convention of the dispatcher ops. Torch's private calls stay in this file.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function

from .._library import HAS_CUDA

Arguments = Sequence[Any]
ShapeRule = Callable[..., list[list[int]]]

_library = torch.library.Library("fastctr", "FRAGMENT")
_warned_devices: set[str] = set()
_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(
    torch._C.DispatchKey.AutocastCUDA
)
_is_batched = torch._C._functorch.is_legacy_batchedtensor  # as under autograd.grad(is_grads_batched=True)
_unwrap_if_dead = torch._C._functorch.unwrap_if_dead  # a tensor that outlived its torch.func transform


class _Mode(threading.local):
    def __init__(self) -> None:
        self.reference = False  # a class-level default would hide the flag from torch.compile's guards


_mode = _Mode()


@contextmanager
def use_reference(enabled: bool = True) -> Iterator[None]:
    """Run every op that this thread calls on `fastctr.reference`, which autograd then differentiates.

    A checkpoint runs its function again later, so give it
    `context_fn=lambda: (use_reference(), use_reference())`.
    """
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


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of the autocast region that holds on the tensor's device, if one does."""
    device = tensor.device.type
    enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def transformed() -> bool:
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

    Both functions take the dispatcher op's arguments. `reference` computes the result. `shapes` checks the
    arguments, and gives the shapes of the result and of the tensors saved for the backward. The first
    `results` of those are returned and differentiable; if that is more than one, the result is a tuple.

    An op that departs from the usual overrides `cast`, `gradients` or `grad_shapes`.
    """

    def __init__(self, name: str, reference: Callable[..., Any], shapes: ShapeRule, results: int = 1) -> None:
        self.forward = getattr(torch.ops.fastctr, name).default
        self.backward = getattr(torch.ops.fastctr, f"{name}_backward").default
        self.reference, self.shapes, self.results = reference, shapes, results
        self.node = type(name.title().replace("_", ""), (_Node,), {})  # names the grad_fn
        # Function.apply less its Python prelude, of which only `_unwrap_if_dead` concerns us.
        self.apply = super(torch.autograd.Function, self.node).apply  # type: ignore[misc]
        torch.library.register_fake(self.forward, self._fake_forward, lib=_library)
        torch.library.register_fake(self.backward, self._fake_backward, lib=_library)
        _library.impl(name, self._autograd_kernel, "Autograd")
        for device, key in (("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA")):
            _library.impl(name, partial(self._autocast_kernel, device), key)

    def __call__(self, *args: Any) -> Any:
        tensors = _tensors(args)
        if not tensors:  # torch.fx proxies, or a mistake that the dispatcher will name
            return self._result(self.forward(*args))
        if torch._C._is_any_autocast_enabled() and (dtype := autocast_dtype(tensors[0])):
            tensors = self.cast(tensors, dtype)
            args = tuple(_replace(args, iter(tensors)))
        tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if (
            _mode.reference
            or transformed()
            or _lacks_kernels(tensors[0])
            or (tracing and torch.onnx.is_in_onnx_export())
        ):
            return self.run_reference(args)
        # A subclass must wrap the result outside the autograd node.
        if tracing or has_torch_function(tensors):
            return self._result(self.forward(*args))
        return self._result(self._run_kernel(args, tensors, self.results))

    def cast(self, tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The tensor arguments in an autocast region of `dtype`."""
        return [t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]

    def gradients(
        self, grad: Tensor, args: Arguments, saved: list[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        """The wanted gradients. Those that came in for any further results are at the end of `saved`."""
        with torch._C._AutoDispatchBelowAutograd():
            return self.backward(grad, *args, saved, wanted)

    def grad_shapes(self, args: Arguments, saved: list[Tensor]) -> list[Sequence[int]]:
        """The shape in which the backward op gives the gradient of each tensor argument."""
        return [t.shape for t in _tensors(args)]

    def run_reference(self, args: Arguments) -> Any:
        self.shapes(*args)
        lead = _tensors(args)[0]
        if not autocast_dtype(lead):
            return self.reference(*args)
        with torch.autocast(lead.device.type, enabled=False):  # the arguments are cast already
            return self.reference(*args)

    def _result(self, outputs: Sequence[Tensor]) -> Any:
        return outputs[0] if self.results == 1 else tuple(outputs[n] for n in range(self.results))

    def _run_kernel(self, args: Arguments, tensors: list[Tensor], count: int | None) -> Sequence[Tensor]:
        """At least the first `count` outputs, or all. Each one costs autograd some microseconds."""
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor.requires_grad:
                    return self.apply(self, args, count, *map(_unwrap_if_dead, tensors))
        with torch._C._AutoDispatchBelowAutograd():
            return self.forward(*args)

    # These two serve calls that come straight to the dispatcher: from the compiler, or an exported module.

    def _autocast_kernel(self, device: str, *args: Any) -> list[Tensor]:
        tensors = self.cast(_tensors(args), torch.get_autocast_dtype(device))
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS):
            return self.forward(*_replace(args, iter(tensors)))

    def _autograd_kernel(self, *args: Any) -> list[Tensor]:
        if torch._C._are_functorch_transforms_active() or (
            forward_ad._current_level >= 0
            and any(forward_ad.unpack_dual(t).tangent is not None for t in _tensors(args))
        ):
            raise NotImplementedError(
                f"torch.func and forward-mode AD do not work through {self.forward}: "
                "call fastctr.ops, or export under fastctr.use_reference()"
            )
        return list(self._run_kernel(args, _tensors(args), None))

    def _fake_forward(self, *args: Any) -> list[Tensor]:
        return [_tensors(args)[0].new_empty(shape) for shape in self.shapes(*args)]

    def _fake_backward(self, grad: Tensor, *rest: Any) -> list[Tensor]:
        *args, saved, wanted = rest
        shapes = self.grad_shapes(args, saved)
        return [grad.new_empty(shape) for shape, want in zip(shapes, wanted, strict=True) if want]


class _Slot:
    """Holds a tensor's place among the arguments, so that only `save_for_backward` keeps it alive."""


class _Node(torch.autograd.Function):
    """An op in the autograd graph. `register_autograd` builds the like at several times the cost a call."""

    @staticmethod
    def forward(
        ctx: Any, op: FusedOp, args: Arguments, count: int | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            outputs = op.forward(*args)
        ctx.op, ctx.slots = op, _replace(args, iter(_Slot, None))
        ctx.save_for_backward(*tensors, *outputs[1:])
        outputs = outputs[:count]
        if len(outputs) > 1:
            ctx.mark_non_differentiable(*outputs[op.results :])
            ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        op, wanted, kept = ctx.op, ctx.needs_input_grad[3:], ctx.saved_tensors
        args = _replace(ctx.slots, iter(kept), _Slot)
        grad, further = grads[0], [g for g in grads[1:] if g is not None]
        if grad is None:
            grad = kept[0].new_zeros(op.shapes(*args)[0])
        if torch.is_grad_enabled() or transformed() or any(map(_is_batched, (grad, *further))):
            found = iter(_reference_gradients(op, args, wanted, (grad, *further)))
        else:
            found = iter(op.gradients(grad, args, [*kept[len(wanted) :], *further], wanted))
        return None, None, None, *[next(found) if want else None for want in wanted]


def _reference_gradients(
    op: FusedOp, args: Arguments, wanted: Sequence[bool], grads: tuple[Tensor, ...]
) -> Sequence[Tensor]:
    """The wanted gradients from those of the first results, differentiable in turn."""
    tensors = _tensors(args)

    def of_wanted(*primals: Tensor) -> tuple[Tensor, ...]:
        chosen = iter(primals)
        merged = (next(chosen) if want else t for t, want in zip(tensors, wanted, strict=True))
        result = op.run_reference(_replace(args, merged))
        return result[: len(grads)] if op.results > 1 else (result,)

    primals = [t for t, want in zip(tensors, wanted, strict=True) if want]
    if transformed() or not torch.is_grad_enabled():
        return torch.func.vjp(of_wanted, *primals)[1](grads)
    # Unlike `vjp`, this works under checkpointing. Without aliases it would count a shared tensor twice.
    aliases = [torch.ops.aten.alias(t) for t in primals]
    return torch.autograd.grad(of_wanted(*aliases), aliases, grads, create_graph=True)
