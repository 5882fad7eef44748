"""What the inputs and the rivals of several ops share."""

import torch
from torch import Tensor


def normal(*shape: int, fan_in: int = 1) -> Tensor:
    return torch.randn(shape) / max(fan_in, 1) ** 0.5


def pair_count(fields: int) -> int:
    return fields * (fields - 1) // 2


def pair_fields(x: Tensor, diagonal: bool = False) -> Tensor:
    """The i and the j of each pair of the fields along axis 1: [2,P]."""
    return torch.triu_indices(x.shape[1], x.shape[1], 0 if diagonal else 1, device=x.device)
