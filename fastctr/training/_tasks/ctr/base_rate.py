"""Starting a model of any class at the rate of the training rows, by way of its last bias."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ....models._model import evaluating

_USUAL = ("linear.bias", "head.bias")


@torch.no_grad()
def shift_outputs(model: nn.Module, outputs: Callable[[], Tensor], mean: float) -> None:
    """Move a bias so that `outputs()`, in eval mode, has that mean. A model that has none stays as it is.

    A bias is a parameter of one number that is named so, or else moves every output alike.
    The model may weight it.
    """
    scalars = {name: each for name, each in reversed(list(model.named_parameters())) if each.numel() == 1}
    with evaluating(model):
        before = outputs()
        for name in sorted(scalars, key=lambda name: (name not in _USUAL, "bias" not in name)):
            bias, first = scalars[name], scalars[name].clone()
            bias.add_(1)
            after = outputs()
            step = after.mean() - before.mean()
            is_bias = "bias" in name or (after - before - step).abs().max() < 1e-3 * step.abs()
            if is_bias and step.abs() > 1e-3:
                bias.add_((mean - after.mean()) / step)
                if (outputs().mean() - mean).abs() < 1e-2:
                    return
            bias.copy_(first)


@torch.no_grad()
def make_constant(model: nn.Module, outputs: Callable[[], Tensor], value: float) -> bool:
    """Zero all weights but a bias. Returns whether every output is then `value`."""
    for parameter in model.parameters():
        parameter.zero_()
    shift_outputs(model.eval(), outputs, value)
    return bool((outputs() - value).abs().max() < 1e-4)
