from torch import Tensor

from .. import reference
from ._dispatch import Arguments, FusedOp
from ._first_call import BATCH, DIM, FIELDS, PAIRS, Draw
from ._precision import matmul_tf32
from ._shapes import Shapes


def pairwise_bilinear(x: Tensor, weight: Tensor) -> Tensor:
    """x_i^T W_p x_j for each pair p = (i < j): what CTR libraries call PNN's outer product.

    Args:
        x: [B,F,D]
        weight: [P,D,D] for full matrices, [P,D] for diagonal ones, or [P] for scalars

    Returns:
        [B,P]
    """
    return _op(x, weight, matmul_tf32())


def _reference(x: Tensor, weight: Tensor, tf32: bool) -> Tensor:
    return reference.pairwise_bilinear(x, weight)


def _shapes(x: Tensor, weight: Tensor, tf32: bool) -> list[list[int]]:
    shapes = Shapes("pairwise_bilinear", "x", x)
    shapes.check("x", x, "BFD")
    shapes.sizes["P"] = x.shape[1] * (x.shape[1] - 1) // 2
    shapes.check("weight", weight, "PDD"[: max(weight.dim(), 1)])
    return [shapes.of("BP")]


def _samples(draw: Draw, tf32: bool) -> list[Arguments]:
    x = draw(BATCH, FIELDS, DIM)
    return [(x, weight, tf32) for weight in (draw(PAIRS, DIM, DIM), draw(PAIRS, DIM), draw(PAIRS))]


_op = FusedOp("pairwise_bilinear", _reference, _shapes, _samples)
