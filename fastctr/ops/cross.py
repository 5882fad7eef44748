from torch import Tensor

from .. import reference
from ._dispatch import FusedOp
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


_op = FusedOp("cross", reference.cross, _shapes)
