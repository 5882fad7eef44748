from torch import Tensor

from .. import reference
from ._dispatch import FusedOp
from ._precision import matmul_tf32
from ._shapes import Shapes


def outer_projection(x: Tensor, weight: Tensor) -> Tensor:
    """s^T W_h s, with s the sum of the fields: the outer product of the PNN paper.

    Args:
        x: [B,F,D]
        weight: [H,D,D], symmetric or not

    Returns:
        [B,H]
    """
    return _op(x, weight, matmul_tf32())


def _reference(x: Tensor, weight: Tensor, tf32: bool) -> Tensor:
    return reference.outer_projection(x, weight)


def _shapes(x: Tensor, weight: Tensor, tf32: bool) -> list[list[int]]:
    shapes = Shapes("outer_projection", "x", x)
    shapes.check("x", x, "BFD")
    shapes.check("weight", weight, "HDD")
    return [shapes.of("BH"), shapes.of("BD")]


def _grad_shapes(x: Tensor, weight: Tensor, tf32: bool) -> list[list[int]]:
    return [[x.shape[0], 1, x.shape[2]], list(weight.shape)]


_op = FusedOp("outer_projection", _reference, _shapes, _grad_shapes)
