import torch
from torch import Tensor

_WORD = 2**32 - 1


def norm_relu_dropout(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rate: float, seed: int
) -> Tensor:
    """Batch norm by the batch's own statistics, if there is a `weight`; ReLU; and dropout by a hash."""
    if weight is not None and bias is not None:
        centred = x - x.mean(0)
        x = centred * (centred.square().mean(0) + eps).rsqrt() * weight + bias
    return hashed_dropout(x.relu(), rate, seed)


def hashed_dropout(x: Tensor, rate: float, seed: int | Tensor) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    kept = _mix(_mix(rows + seed)[:, None] + columns) >= int(rate * 2**32)
    return x * kept / (1 - rate)


def draw_seed() -> Tensor:
    return torch.randint(2**32, (), device="cpu")


def _mix(h: Tensor) -> Tensor:
    """Of 32-bit words. The constants are from Chris Wellons's hash-prospector, in the public domain."""
    h = h & _WORD
    h = (h ^ h >> 16) * 0x21F0AAAD & _WORD
    h = (h ^ h >> 15) * 0x735A2D97 & _WORD
    return h ^ h >> 15
