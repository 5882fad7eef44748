from torch import Tensor

from .. import reference
from ._dispatch import Arguments, FusedOp
from ._first_call import BATCH, DIM, FIELDS, Draw
from ._shapes import Shapes


def bi_interaction(x: Tensor) -> Tensor:
    """The sum over i < j of x_i * x_j: the pooling of NFM and, summed over D, the pair term of FM.

    Args:
        x: [B,F,D]

    Returns:
        [B,D]
    """
    return _op(x)


def _shapes(x: Tensor) -> list[list[int]]:
    shapes = Shapes("bi_interaction", "x", x)
    shapes.check("x", x, "BFD")
    return [shapes.of("BD")]


def _samples(draw: Draw, tf32: bool) -> list[Arguments]:
    return [(draw(BATCH, FIELDS, DIM),)]


_op = FusedOp("bi_interaction", reference.bi_interaction, _shapes, _samples)
