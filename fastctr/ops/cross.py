from torch import Tensor

from .. import reference
from ._dispatch import Arguments, FusedOp
from ._first_call import BATCH, DIM, FIELDS, Draw
from ._shapes import Shapes


def cross(x: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """DCN's cross network: L times y <- x (y . w_l) + b_l + y, from y = x.

    Args:
        x: [B,N]
        weights: [L,N]
        biases: [L,N]

    Returns:
        [B,N]
    """
    return _op(x, weights, biases)


def _shapes(x: Tensor, weights: Tensor, biases: Tensor) -> list[list[int]]:
    shapes = Shapes("cross", "x", x)
    shapes.check("x", x, "BN")
    shapes.check("weights", weights, "LN")
    shapes.check("biases", biases, "LN")
    if weights.shape[0] == 0:
        shapes.fail("weights must have at least one layer, got none")
    return [shapes.of("BN")]


def _samples(draw: Draw, tf32: bool) -> list[Arguments]:
    return [(draw(BATCH, FIELDS * DIM), draw(3, FIELDS * DIM) / 8, draw(3, FIELDS * DIM))]


_op = FusedOp("cross", reference.cross, _shapes, _samples)
