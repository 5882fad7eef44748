from typing import Literal, overload

import torch
from torch import Tensor

from .. import reference
from ._dispatch import Arguments, FusedOp
from ._first_call import BATCH, DIM, FIELDS, WIDTH, Draw
from ._precision import matmul_tf32
from ._shapes import Shapes


@overload
def pairwise_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    scale: Tensor | None = None,
    return_weights: Literal[False] = False,
) -> Tensor: ...
@overload
def pairwise_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    scale: Tensor | None = None,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]: ...
def pairwise_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    scale: Tensor | None = None,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """AFM's pooling: the sum of a_p (x_i * x_j), with a = softmax of projection . relu(W (x_i * x_j) + bias).

    Args:
        x: [B,F,D]
        weight: [A,D]
        bias: [A]
        projection: [A]
        scale: [B,P], multiplies a in the sum, as a dropout mask does
        return_weights: also return a, as the softmax gave it. It is differentiable.

    Returns:
        [B,D], and with `return_weights` [B,P]
    """
    pooled, weights = _op(x, weight, bias, projection, scale, matmul_tf32())
    return _choose(pooled, weights, return_weights)


@torch.fx.wrap  # tracing the layer itself makes a proxy of the flag
def _choose(pooled: Tensor, weights: Tensor, return_weights: bool) -> Tensor | tuple[Tensor, Tensor]:
    return (pooled, weights) if return_weights else pooled


def _reference(
    x: Tensor, weight: Tensor, bias: Tensor, projection: Tensor, scale: Tensor | None, tf32: bool
) -> Tensor | tuple[Tensor, Tensor]:
    return reference.pairwise_attention(x, weight, bias, projection, scale, return_weights=True)


def _shapes(
    x: Tensor, weight: Tensor, bias: Tensor, projection: Tensor, scale: Tensor | None, tf32: bool
) -> list[list[int]]:
    shapes = Shapes("pairwise_attention", "x", x)
    shapes.check("x", x, "BFD")
    shapes.sizes["P"] = x.shape[1] * (x.shape[1] - 1) // 2
    shapes.check("weight", weight, "AD")
    shapes.check("bias", bias, "A")
    shapes.check("projection", projection, "A")
    if weight.numel() == 0:
        shapes.fail("weight must not be empty")
    if scale is not None:
        shapes.check("scale", scale, "BP")
    return [shapes.of("BD"), shapes.of("BP")]


def _samples(draw: Draw, tf32: bool) -> list[Arguments]:
    return [(draw(BATCH, FIELDS, DIM), draw(WIDTH, DIM), draw(WIDTH), draw(WIDTH), None, tf32)]


_op = FusedOp("pairwise_attention", _reference, _shapes, _samples, results=2, batched=("x", "scale"))
