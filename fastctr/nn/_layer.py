"""What the layers share."""

import math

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
        if size < 1:
            raise ValueError(f"{type(layer).__name__}: {name} must be at least 1, got {size}")


def parameter(*shape: int, device: Device, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))


def xavier_(weight: Tensor, fans: tuple[int, int] | None = None) -> None:
    """Xavier-uniform. The default fans are those of one linear map from all the later axes to the first."""
    bound = math.sqrt(6 / sum(fans or (math.prod(weight.shape[1:]), weight.shape[0])))
    nn.init.uniform_(weight, -bound, bound)
