"""Starting a model of any class at the rates of the training rows, by way of its last biases."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ....models._model import evaluating

_USUAL = ("linear.bias", "head.bias")
_TRIES = 12  # one is enough where the output is linear in the bias


@torch.no_grad()
def shift_outputs(model: nn.Module, outputs: Callable[[], Tensor], means: Sequence[float]) -> None:
    """Move a bias for each label so that `outputs()`, in eval mode, has those means.

    A bias is a parameter of one number, or of one for each label, that is named so or else moves every row
    alike. The model may weight it. An output that has none stays as it is.
    """
    small = {
        name: each
        for name, each in reversed(list(model.named_parameters()))
        if each.numel() in (1, len(means))
    }
    names = sorted(small, key=lambda name: (name not in _USUAL, "bias" not in name))
    numbers = [(name, number) for name in names for number in small[name].view(-1)]
    with evaluating(model):
        for label, mean in enumerate(means):
            for name, number in numbers:
                first = number.clone()
                if _shifted(number, "bias" in name, lambda: outputs().reshape(-1, len(means)), label, mean):
                    break
                number.copy_(first)


def _shifted(bias: Tensor, is_named: bool, outputs: Callable[[], Tensor], label: int, mean: float) -> bool:
    """Whether it took that label's output to `mean`, by the secant method, and left earlier ones alone."""
    before = outputs().clone()
    bias.add_(1)
    change = (after := outputs()) - before
    found = after[:, label].mean()
    slope = found - before[:, label].mean()
    is_bias = is_named or (change[:, label] - slope).abs().max() < 1e-3 * slope.abs()
    if not (is_bias and slope.abs() > 1e-3) or change[:, :label].any():
        return False
    for _ in range(_TRIES):
        step, earlier = (mean - found) / slope, found
        bias.add_(step)
        found = outputs()[:, label].mean()
        slope = (found - earlier) / step
        if (found - mean).abs() < 1e-5 or not slope.abs() > 1e-3:
            break
    return bool((found - mean).abs() < 1e-2)


@torch.no_grad()
def make_constant(model: nn.Module, outputs: Callable[[], Tensor], values: Sequence[float]) -> bool:
    """Zero all weights but a bias for each label. Returns whether every row's outputs are then `values`."""
    for parameter in model.parameters():
        parameter.zero_()
    shift_outputs(model.eval(), outputs, values)
    return bool((outputs() - torch.tensor(values)).abs().max() < 1e-4)
