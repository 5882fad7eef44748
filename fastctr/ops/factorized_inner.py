from torch import Tensor

from .. import reference
from ._dispatch import Arguments, FusedOp
from ._first_call import BATCH, DIM, FIELDS, WIDTH, Draw
from ._precision import matmul_tf32
from ._shapes import Shapes


def factorized_inner(x: Tensor, theta: Tensor) -> Tensor:
    """The squared norm of the sum over f of theta[h,f] x_f: the rank-one inner product of the PNN paper.

    Args:
        x: [B,F,D]
        theta: [H,F]

    Returns:
        [B,H]
    """
    return _op(x, theta, matmul_tf32())


def _reference(x: Tensor, theta: Tensor, tf32: bool) -> Tensor:
    return reference.factorized_inner(x, theta)


def _shapes(x: Tensor, theta: Tensor, tf32: bool) -> list[list[int]]:
    shapes = Shapes("factorized_inner", "x", x)
    shapes.check("x", x, "BFD")
    shapes.check("theta", theta, "HF")
    return [shapes.of("BH")]


def _samples(draw: Draw, tf32: bool) -> list[Arguments]:
    return [(draw(BATCH, FIELDS, DIM), draw(WIDTH, FIELDS), tf32)]


_op = FusedOp("factorized_inner", _reference, _shapes, _samples)
