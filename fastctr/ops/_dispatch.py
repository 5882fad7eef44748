"""The one wrapper behind every op: autocast, the choice between kernel and reference, autograd and fakes.

csrc/ops/op.h gives the calling convention of the dispatcher ops.
"""

import sys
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

from .. import _torch
from . import _devices, _first_call
from ._errors import raise_with_its_type

Arguments = Sequence[Any]
ShapeRule = Callable[..., list[list[int]]]

_library = torch.library.Library("fastctr", "FRAGMENT")
_first_calls = threading.Lock()
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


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


def _is_dtensor(tensor: Tensor) -> bool:
    """Without importing its module: until that is imported, there is none."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of the autocast region that holds on the tensor's device, if one does."""
    device = tensor.device.type
    # The common devices are named, since the compiler of torch 2.11 cannot trace the question.
    available = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)
    enabled = available and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def transformed() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is at work. The kernels have rules for neither."""
    return _torch.in_functorch_transform() or _torch.in_forward_mode()


def is_plain_eager(*tensors: Tensor | None) -> bool:
    """Whether nothing traces, transforms or wraps a call on these tensors."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or transformed():
        return False
    if _torch.count_dispatch_modes():
        return False
    return all(t is None or (type(t) in _PLAIN_TYPES and not _torch.is_batched(t)) for t in tensors)


def _is_recorded(tensor: Tensor) -> bool:
    """Whether a call goes into a CUDA graph or a trace of `make_fx`, or has tensors without data."""
    return _torch.is_fake_or_traced(tensor) or torch.cuda.is_current_stream_capturing()


def _call_kernel(kernel: Callable[..., list[Tensor]], *args: Any) -> list[Tensor]:
    try:
        with _torch.below_autograd():
            return kernel(*args)
    except (RuntimeError, MemoryError) as error:
        raise_with_its_type(error, kernel, _tensors(args))
        raise


class FusedOp:
    """`fastctr::name` and `fastctr::name_backward`, called as one differentiable function.

    Both functions take the dispatcher op's arguments. `reference` computes the result. `shapes` checks the
    arguments, and gives the shapes of the result and of the tensors saved for the backward. The first
    `results` of those are returned and differentiable; if that is more than one, the result is a tuple.
    `samples` gives the tiny calls on which the kernels are tried before their first use on a GPU. `batched`
    names the arguments whose first axis is the batch, as that of each result is.

    An op that departs from the usual overrides `cast`, `gradients`, `grad_shapes` or `run_distributed`.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        shapes: ShapeRule,
        samples: _first_call.Samples,
        results: int = 1,
        batched: Sequence[str] = ("x",),
    ) -> None:
        self.name, self.samples, self.batched = name, samples, batched
        self.checked: set[tuple[torch.device, torch.dtype]] = set()
        self.faulty: tuple[tuple[torch.device, torch.dtype], ...] = ()  # torch.compile guards on a tuple
        self.forward = getattr(torch.ops.fastctr, name).default
        self.backward = getattr(torch.ops.fastctr, f"{name}_backward").default
        self.argument_names = _torch.argument_names(self.forward)
        self.reference, self.shapes, self.results = reference, shapes, results
        self.node = type(name.title().replace("_", ""), (_Node,), {})  # names the grad_fn
        # Function.apply less its Python prelude, of which only `unwrap_if_dead` concerns us.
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
        for tensor in tensors:
            if type(tensor) not in _PLAIN_TYPES and _is_dtensor(tensor):
                return self.run_distributed(args)
        if _torch.is_any_autocast_enabled() and (dtype := autocast_dtype(tensors[0])):
            tensors = self.cast(tensors, dtype)
            args = tuple(_replace(args, iter(tensors)))
        tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if (
            _mode.reference
            or transformed()
            or (tracing and torch.onnx.is_in_onnx_export())
            or (not _devices.on_host(tensors[0]) and self._avoids_kernel(tensors[0], tracing))
        ):
            return self.run_reference(args)
        if tracing:
            return self._result(self.forward(*args))
        if has_torch_function(tensors):  # a subclass must wrap the result outside the autograd node
            try:
                return self._result(self.forward(*args))
            except (RuntimeError, MemoryError) as error:
                raise_with_its_type(error, self.forward, tensors)
                raise
        return self._result(self._run_kernel(args, tensors, self.results))

    def with_saved(self, *args: Any) -> Sequence[Tensor]:
        """For a plain eager call: the result, and then what the kernel, if it ran, saves for the backward."""
        if _mode.reference:
            return [self.run_reference(args)]
        return self._run_kernel(args, _tensors(args), None)

    def cast(self, tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The tensor arguments in an autocast region of `dtype`."""
        return [t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors]

    def gradients(
        self, grad: Tensor, args: Arguments, saved: list[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        """The wanted gradients. Those that came in for any further results are at the end of `saved`."""
        return _call_kernel(self.backward, grad, *args, saved, wanted)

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

    def run_distributed(self, args: Arguments) -> Any:
        """A call with DTensors, as an ordinary one on each rank's samples."""
        from ._dtensor import BatchSplit

        named = [
            (name, t) for name, arg in zip(self.argument_names, args, strict=True) for t in _tensors([arg])
        ]
        split = BatchSplit(self.name, {name: t for name, t in named if name in self.batched})
        local = [
            split.own_samples(t) if name in self.batched else split.whole_weight(name, t) for name, t in named
        ]
        result = self(*_replace(args, iter(local)))
        return split.result(result) if self.results == 1 else tuple(map(split.result, result))

    def _result(self, outputs: Sequence[Tensor]) -> Any:
        return outputs[0] if self.results == 1 else tuple(outputs[n] for n in range(self.results))

    def _run_kernel(self, args: Arguments, tensors: list[Tensor], count: int | None) -> Sequence[Tensor]:
        """At least the first `count` outputs, or all. Each one costs autograd some microseconds."""
        if torch.is_grad_enabled():
            for tensor in tensors:
                if tensor.requires_grad:
                    return self.apply(self, args, count, *map(_torch.unwrap_if_dead, tensors))
        return _call_kernel(self.forward, *args)

    def _avoids_kernel(self, lead: Tensor, tracing: bool) -> bool:
        """Whether the device has no kernel, or one that failed the check which the first eager call makes."""
        key = device, dtype = lead.device, lead.dtype
        if _devices.lacks_kernels(device):
            return True
        unchecked = not tracing and key not in self.checked and dtype in _first_call.TOLERANCES
        if unchecked and not _is_recorded(lead):
            self._check_once(device, dtype)
        return key in self.faulty

    def _check_once(self, device: torch.device, dtype: torch.dtype) -> None:
        fault = None
        with _first_calls:
            if (device, dtype) not in self.checked and not _first_call.has_passed(device):
                steps = self._kernel_step, self._reference_step
                fault = _first_call.find_fault(self.samples, *steps, device, dtype)
            if fault:
                self.faulty += ((device, dtype),)
            self.checked.add((device, dtype))
        if fault:
            warnings.warn(
                f"fastctr's {self.name} kernels differ from the reference in {dtype} on {device}: {fault}. "
                "The reference runs in their place.",
                stacklevel=5,
            )

    def _kernel_step(self, args: Arguments, draw: _first_call.Draw) -> list[Tensor]:
        """Without autograd, whose thread for this device may be the one that is waiting for the check."""
        outputs = _call_kernel(self.forward, *args)
        results = outputs[: self.results]
        grad, *further = [draw(*result.shape) for result in results]
        wanted = [tensor.is_floating_point() for tensor in _tensors(args)]
        return [*results, *self.gradients(grad, args, [*outputs[1:], *further], wanted)]

    def _reference_step(self, args: Arguments, draw: _first_call.Draw) -> list[Tensor]:
        leaves = [tensor.requires_grad_() for tensor in _tensors(args) if tensor.is_floating_point()]
        result = self.reference(*args)
        results = result if self.results > 1 else (result,)
        grads = torch.autograd.grad(results, leaves, [draw(*result.shape) for result in results])
        return [*results, *grads]

    # These two serve calls that come straight to the dispatcher: from the compiler, or an exported module.

    def _autocast_kernel(self, device: str, *args: Any) -> list[Tensor]:
        tensors = self.cast(_tensors(args), torch.get_autocast_dtype(device))
        with _torch.below_autocast():
            return self.forward(*_replace(args, iter(tensors)))

    def _autograd_kernel(self, *args: Any) -> list[Tensor]:
        if _torch.in_functorch_transform() or (
            _torch.in_forward_mode()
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
        outputs = _call_kernel(op.forward, *args)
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
        if torch.is_grad_enabled() or transformed() or any(map(_torch.is_batched, (grad, *further))):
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
