"""What the layers share."""

import math
import operator
from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

Device = torch.device | str | int | None


class Stateless(nn.Module):
    """A layer with no parameters that is built and reset like those that have some."""

    def __init__(self, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()

    def reset_parameters(self) -> None:
        """There is nothing to reset."""


def require_positive(layer: nn.Module, **sizes: int) -> None:
    for name, size in sizes.items():
        if not _is_integer(size):
            raise ValueError(f"{type(layer).__name__}: {name} must be an integer, got {size!r}")
        if size < 1:
            raise ValueError(f"{type(layer).__name__}: {name} must be at least 1, got {size}")


def positive_sizes(owner: object, name: str, given: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, Iterable) else ()
    if not sizes or not all(_is_integer(size) and size >= 1 for size in sizes):
        raise ValueError(f"{type(owner).__name__}: {name} must be one or more positive sizes, got {given!r}")
    return tuple(map(int, sizes))


def require_rates(owner: object, **rates: float) -> None:
    for name, rate in rates.items():
        if not isinstance(rate, float | Real) or not 0 <= rate <= 1:
            raise ValueError(f"{type(owner).__name__}: {name} must be from 0 to 1, got {rate!r}")


def _is_integer(size: Any) -> bool:
    """A NumPy integer is one, and so is a tensor such as `ids.max() + 1`."""
    try:
        operator.index(size)
    except TypeError:
        return False
    return not isinstance(size, bool)


def parameter(*shape: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))


def xavier_(weight: Tensor, fans: tuple[int, int] | None = None) -> None:
    """Xavier-uniform. The default fans are those of one linear map from all the later axes to the first."""
    bound = math.sqrt(6 / sum(fans or (math.prod(weight.shape[1:]), weight.shape[0])))
    nn.init.uniform_(weight, -bound, bound)
