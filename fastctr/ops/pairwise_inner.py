from torch import Tensor

from .. import reference
from ._dispatch import Arguments, FusedOp
from ._first_call import BATCH, DIM, FIELDS, Draw
from ._precision import matmul_tf32
from ._shapes import Shapes


def pairwise_inner(x: Tensor, diagonal: bool = False) -> Tensor:
    """<x_i, x_j> for each pair i < j, in the order of `torch.triu_indices`: the product of PNN and DLRM.

    Args:
        x: [B,F,D]
        diagonal: take the pairs i <= j instead

    Returns:
        [B,P], with P = F(F-1)/2, or F(F+1)/2 with `diagonal`
    """
    return _op(x, diagonal, matmul_tf32())


def _reference(x: Tensor, diagonal: bool, tf32: bool) -> Tensor:
    return reference.pairwise_inner(x, diagonal)


def _shapes(x: Tensor, diagonal: bool, tf32: bool) -> list[list[int]]:
    shapes = Shapes("pairwise_inner", "x", x)
    shapes.check("x", x, "BFD")
    batch, fields = shapes.of("BF")
    return [[batch, fields * (fields + (1 if diagonal else -1)) // 2]]


def _samples(draw: Draw, tf32: bool) -> list[Arguments]:
    return [(draw(BATCH, FIELDS, DIM), False, tf32)]


_op = FusedOp("pairwise_inner", _reference, _shapes, _samples)
