"""What follows each Linear of an MLP in training, as one op."""

import torch
from torch import Tensor

from ...reference.norm_relu_dropout import draw_seed
from ...reference.norm_relu_dropout import norm_relu_dropout as _reference
from .._dispatch import FusedOp
from .._shapes import Shapes


def norm_relu_dropout(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rate: float
) -> tuple[Tensor, Tensor | None]:
    """x [B,N] -> the result, and with a `weight`, the batch's mean and biased variance, [2,N].

    The mask follows from one draw of torch's generator for the CPU.
    """
    seed = int(draw_seed()) if rate else 0
    result, *statistics = _op.with_saved(x, weight, bias, eps, rate, seed)
    if weight is None or statistics:
        return result, statistics[0] if statistics else None
    variance, mean = torch.var_mean(x.detach(), 0, correction=0)  # under `use_reference`
    return result, torch.stack([mean, variance])


def _shapes(x: Tensor, weight: Tensor | None, bias: Tensor | None, *_: float) -> list[list[int]]:
    shapes = Shapes("norm_relu_dropout", "x", x)
    shapes.check("x", x, "BN")
    if weight is None or bias is None:
        return [shapes.of("BN")]
    shapes.check("weight", weight, "N")
    shapes.check("bias", bias, "N")
    return [shapes.of("BN"), [2, *shapes.of("N")]]


_op = FusedOp("norm_relu_dropout", _reference, _shapes, samples=lambda draw, tf32: [])
