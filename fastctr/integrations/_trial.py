"""Times each swap against the library's own code, on what the layer gets from an example."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._torch import swap_in_copies_of_buffers, tree_leaves, tree_map_only
from ..ops import _devices

_LEAST_GAIN = 1.05  # a smaller one may be noise
_ROUNDS = 7
_TURN_SECONDS = 0.01


@dataclass
class Layer:
    """A module, its class without and with the swap, and the arguments of each call that its method got."""

    module: nn.Module
    method: str
    plain: type
    swapped: type
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)


def without_gain(model: nn.Module, inputs: tuple[Any, ...], layers: Sequence[Layer]) -> dict[nn.Module, str]:
    """The layers that are not worth swapping, each with the reason. Outer layers must be listed first."""
    reasons = {}
    tensors = [*model.parameters(), *_tensors(inputs)]
    gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    with torch.random.fork_rng(gpus), _state_kept(model):
        _record(model, inputs, layers)
        for layer in reversed(layers):  # so that each is timed with the layers inside it as they will be
            if reason := _objection(layer):
                reasons[layer.module] = reason
            else:
                layer.module.__class__ = layer.swapped
    return reasons


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@contextmanager
def _state_kept(model: nn.Module) -> Iterator[None]:
    """Puts back the modules' classes and attributes. Buffers, such as batch norm's, give way to copies."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError("accelerate: with example_inputs, lazy layers must have had their first call")
    saved = [(module, type(module), dict(vars(module))) for module in model.modules()]
    try:
        for module in model.modules():
            swap_in_copies_of_buffers(module)
        yield
    finally:
        for module, kind, attributes in saved:
            if type(module) is not kind:
                module.__class__ = kind
            vars(module).clear()
            vars(module).update(attributes)
        torch.clear_autocast_cache()


def _record(model: nn.Module, inputs: tuple[Any, ...], layers: Sequence[Layer]) -> None:
    """Runs the model once on the library's own code, which reaches every layer that a swap would bypass."""

    def recording(layer: Layer, /, *args: Any, **kwargs: Any) -> Any:
        layer.calls.append((args, kwargs))
        return getattr(layer.plain, layer.method)(layer.module, *args, **kwargs)

    for layer in layers:
        layer.module.__class__ = layer.plain
        setattr(layer.module, layer.method, partial(recording, layer))
    with torch.no_grad():
        model(*inputs)
    for layer in layers:
        delattr(layer.module, layer.method)


def _objection(layer: Layer) -> str | None:
    from ..bench._measure import race  # late, since `import fastctr` does without that package

    if not layer.calls:
        return "the example never reaches it"
    devices = [tensor.device for tensor in (*_tensors(layer.calls), *layer.module.parameters())]
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    if device.type == "meta":
        raise ValueError("accelerate: example_inputs cannot be timed on the meta device")
    if reason := _devices.obstacle(device):
        return reason
    steps = {"plain": _step(layer, layer.plain), "swapped": _step(layer, layer.swapped)}
    race(steps, device, rounds=1, turn=0)  # warms both
    seconds = race(steps, device, _ROUNDS, _TURN_SECONDS)
    if "swapped" not in seconds:
        return "it runs out of memory on our kernels"
    if "plain" not in seconds or seconds["plain"] >= _LEAST_GAIN * seconds["swapped"]:
        return None
    ours, theirs = 1000 * seconds["swapped"], 1000 * seconds["plain"]
    return f"it gains nothing on the example: {ours:.3g} ms on our kernels, and {theirs:.3g} ms as it is"


def _step(layer: Layer, kind: type) -> Callable[[], None]:
    """The recorded calls through one class's method; in training, with their backward."""
    method = getattr(kind, layer.method)
    training = layer.module.training and torch.is_grad_enabled()

    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(training and tensor.is_floating_point())

    calls = tree_map_only(Tensor, leaf, layer.calls)
    leaves = [tensor for tensor in (*_tensors(calls), *layer.module.parameters()) if tensor.requires_grad]

    def step() -> None:
        torch.clear_autocast_cache()  # as at the end of each region
        with torch.set_grad_enabled(training):
            results = _tensors([method(layer.module, *args, **kwargs) for args, kwargs in calls])
        if training and (results := [result for result in results if result.requires_grad]):
            torch.autograd.grad(results, leaves, [torch.ones_like(t) for t in results], allow_unused=True)

    return step
