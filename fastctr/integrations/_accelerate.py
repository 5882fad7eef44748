"""A module is swapped by giving it a subclass of its own class, in which one method is ours.

Nothing in the instance changes, so its parameters, keys and hooks stay, and so do references to it.
"""

import functools
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..ops import _devices
from . import (
    _deepctr_torch,
    _fuxictr,
    _fuxictr_zoo,
    _recbole,
    _tiny,
    _torch_rechub,
    _torchfm,
    _torchrec,
    _trial,
)
from ._fingerprint import fingerprint
from ._swap import Swap, path_of

Model = TypeVar("Model", bound=nn.Module)

_PEERS = [
    file.peer
    for file in (_deepctr_torch, _fuxictr, _fuxictr_zoo, _recbole, _torch_rechub, _torchfm, _torchrec)
]
_SWAPS = {path: swap for peer in _PEERS for path, swap in peer.swaps.items()}
_LEFT = {path: reason for peer in _PEERS for path, reason in peer.left.items()}

_BY_HAND = (
    'It knows only the layers of other libraries. For code of your own, the table "From PyTorch code to an '
    'op" in docs/own-layers.md names the op to call in its place'
)

_log = logging.getLogger("fastctr.accelerate")


def accelerate(model: Model, example_inputs: Any = None) -> Model:
    """Run the interaction layers of other libraries inside `model` on our kernels, in place, and return it.

    It knows torchfm, deepctr-torch, FuxiCTR, torch-rechub, RecBole and TorchRec. Results agree to rounding,
    and the parameters and `state_dict` keys stay the same. The logger "fastctr.accelerate" says, at level
    INFO, what was swapped, and what was left and why. A model with nothing to swap gives a warning.

    Args:
        model: any module. A layer on a device where we have no kernels is left alone.
        example_inputs: a tuple of the model's arguments, or its one argument. Each layer is then timed both
            ways on what it gets from them, and swapped only if it gains, even if an earlier call swapped it.
            In training mode the time includes the backward.
    """
    _check("accelerate", model)
    swaps, reasons = _survey(model)
    if example_inputs is not None:
        inputs = example_inputs if isinstance(example_inputs, tuple) else (example_inputs,)
        layers = [_layer(module, swap) for module, swap in swaps.items() if _can_change_class(module)]
        for module, reason in _trial.without_gain(model, inputs, layers).items():
            _unswap(module)
            del swaps[module]
            reasons[module] = reason
    left = []
    for name, module in model.named_modules():
        kind: type = type(module)
        label = f"{name or 'the model'} ({kind.__name__})"
        if swap := swaps.get(module):
            if swap_of(module) is None:
                module.__class__ = _subclass(kind, swap)
                _log.info("swapped %s: %s, as in %s", label, swap.method, swap.peer)
        elif module in reasons:
            left.append(f"{label}: {reasons[module]}")
            _log.info("left %s", left[-1])
    if not swaps:
        message = f"fastctr.accelerate found nothing to swap in {type(model).__name__}"
        warnings.warn("; left ".join([message, *left]) if left else f"{message}. {_BY_HAND}", stacklevel=2)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, in place, and return the model."""
    _check("restore", model)
    for name, module in model.named_modules():
        if swap_of(module) is not None:
            _unswap(module)
            _log.info("restored %s (%s)", name or "the model", type(module).__name__)
    return model


def swap_of(module: nn.Module) -> Swap | None:
    """The swap that is in force on a module."""
    return getattr(type(module), "_fastctr_swap", None)


def _is_ours(kind: type) -> bool:
    return "_fastctr_swap" in vars(kind)


def _unswap(module: nn.Module) -> None:
    kind = type(module)
    if _is_ours(kind):
        module.__class__ = kind.__bases__[0]
        return
    for above in kind.__mro__:  # a parametrization may since have put a class of its own on top
        if any(map(_is_ours, above.__bases__)):
            above.__bases__ = tuple(b.__bases__[0] if _is_ours(b) else b for b in above.__bases__)


def _can_change_class(module: nn.Module) -> bool:
    return swap_of(module) is None or _is_ours(type(module))


def _layer(module: nn.Module, swap: Swap) -> _trial.Layer:
    kind: type = type(module)
    plain = kind.__bases__[0] if _is_ours(kind) else kind
    return _trial.Layer(module, swap.method, plain, _subclass(plain, swap))


def _survey(model: nn.Module) -> tuple[dict[nn.Module, Swap], dict[nn.Module, str]]:
    """The layers that are or can be swapped, and the other known ones, each with the reason to leave it."""
    swaps, reasons, covered = {}, {}, set()
    for module in model.modules():
        if module in covered:
            continue
        swap, reason = swap_of(module), None
        if swap is None:
            swap, reason = _recognise(type(module))
            if swap is not None:
                reason = _device_obstacle(module, model) or _instance_obstacle(module, swap)
        if reason:
            reasons[module] = reason
        elif swap is not None:
            swaps[module] = swap
            if swap.covers:
                covered.update(getattr(module, swap.covers).modules())
    return swaps, reasons


def _check(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function}: model must be a torch.nn.Module, got {type(model).__name__}")


def _recognise(kind: type) -> tuple[Swap | None, str | None]:
    """The swap for a class, or else the reason to leave it, or neither if it is no layer that we know."""
    for base in kind.__mro__:
        if reason := _LEFT.get(path_of(base)):
            return None, reason
        swap = _SWAPS.get(path_of(base)) or _SWAPS.get(base.__name__)
        if swap is None:
            continue
        digest = fingerprint(_function(base, name) for name in (swap.method, *swap.relies_on))
        if digest == swap.digest:
            for name in _own_methods(swap):
                if getattr(kind, name) is not getattr(base, name):
                    return None, f"it is a subclass with its own {name}"
            return swap, None
        if "." not in swap.path and not _is_zoo_model(base):
            continue  # it only shares a name
        if digest is None:
            return None, f"its source cannot be read, to compare with that of {swap.peer}"
        return None, f"its code differs from that of {swap.peer} (fingerprint {digest}, not {swap.digest})"
    return None, None


def _is_zoo_model(kind: type) -> bool:
    return any(base.__module__.startswith("fuxictr.") for base in kind.__bases__)


def _function(kind: type, name: str) -> object:
    if "." not in name:
        return getattr(kind, name, None)
    module, owner, method = name.rsplit(".", 2)
    return getattr(getattr(sys.modules.get(module), owner, None), method, None)


def _own_methods(swap: Swap) -> list[str]:
    """The methods that a subclass or an instance must not have replaced."""
    return [n for n in ("forward", swap.method, *swap.relies_on) if "." not in n and n != "__init__"]


def _device_obstacle(module: nn.Module, model: nn.Module) -> str | None:
    """A layer without parameters is taken to run wherever the model's are."""
    devices = {p.device for p in module.parameters()} or {p.device for p in model.parameters()}
    reasons = [_devices.obstacle(device) for device in devices]
    return reasons[0] if reasons and all(reasons) else None


def _lacks_kernels(module: nn.Module, first: Any) -> bool:
    """Whether a call, whose first argument may be a whole batch of the peer's, runs where we have none."""
    lead = first[0] if isinstance(first, list | tuple) and first else first
    if not isinstance(lead, Tensor):
        lead = next(module.parameters(), None)
    return lead is not None and not _devices.on_host(lead) and _devices.lacks_kernels(lead.device)


def _instance_obstacle(module: nn.Module, swap: Swap) -> str | None:
    for name in _own_methods(swap):
        if name in vars(module):
            return f"it has a {name} of its own"
    if parametrize.is_parametrized(module):  # removing one needs its class to be the outermost
        return "it is parametrized"
    if reason := swap.obstacle(module):
        return reason
    if swap.usual_pairs is not None and not swap.usual_pairs(module):
        return "it selects other pairs than all i < j in order"
    return None


@functools.cache
def _subclass(kind: type, swap: Swap) -> type:
    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _revive, (kind,), self.__getstate__()

    members = {swap.method: _method(kind, swap), "__reduce_ex__": reduce, "_fastctr_swap": swap}
    members |= swap.members
    return type(kind.__name__, (kind,), {"__module__": __name__, "__doc__": kind.__doc__, **members})


def _method(kind: type, swap: Swap) -> Callable[..., Any]:
    original = getattr(kind, swap.method)
    replacement, obstacle, tiny = swap.replacement, swap.obstacle, swap.tiny

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()), None)
        is_tiny = tiny is not None and _tiny.applies(tiny, self, first)
        if is_tiny or _lacks_kernels(self, first) or obstacle(self):
            return original(self, *args, **kwargs)
        result = replacement(self, *args, **kwargs)
        return original(self, *args, **kwargs) if result is NotImplemented else result

    # torch.compile limits the graphs of one code object, so each class gets its own.
    method.__code__ = method.__code__.replace(co_name=f"{kind.__name__}_{swap.method}")
    return functools.wraps(original)(method)


def _revive(kind: type) -> object:
    """An empty module for a copy or a pickle to fill. Saved models name this function: it must stay here."""
    swap, reason = _recognise(kind)
    if swap is None:
        warnings.warn(f"fastctr: {kind.__name__} is no longer accelerated: {reason}", stacklevel=2)
    return object.__new__(kind if swap is None else _subclass(kind, swap))
