from torch import Tensor

from .. import reference
from ._dispatch import Arguments, FusedOp
from ._first_call import BATCH, DIM, FIELDS, PAIRS, Draw
from ._precision import matmul_tf32
from ._shapes import Shapes


def pairwise_product(x: Tensor, weight: Tensor | None = None) -> Tensor:
    """(x_i W) * x_j, a vector for each pair p = (i < j): FiBiNET's bilinear interaction.

    Args:
        x: [B,F,D]
        weight: [P,D,D] for a W of each pair, [F-1,D,D] for one of each field i, [D,D] for a shared one, or
            None for the identity

    Returns:
        [B,P,D]
    """
    return _op(x, weight, matmul_tf32())


def _reference(x: Tensor, weight: Tensor | None, tf32: bool) -> Tensor:
    return reference.pairwise_product(x, weight)


def _shapes(x: Tensor, weight: Tensor | None, tf32: bool) -> list[list[int]]:
    shapes = Shapes("pairwise_product", "x", x)
    shapes.check("x", x, "BFD")
    firsts = max(x.shape[1] - 1, 0)
    pairs = x.shape[1] * firsts // 2
    shapes.sizes |= {"I": firsts, "P": pairs}
    if weight is not None:
        if weight.dim() <= 2:
            shape = "DD"
        elif weight.shape[0] == firsts:
            shape = "IDD"
        elif weight.shape[0] == pairs:
            shape = "PDD"
        else:
            allowed = f"[P={pairs}, D, D], [F-1={firsts}, D, D] or [D, D]"
            shapes.fail(f"weight must be {allowed}, got {weight.shape[0]} matrices")
        shapes.check("weight", weight, shape)
    return [shapes.of("BPD")]


def _samples(draw: Draw, tf32: bool) -> list[Arguments]:
    x = draw(BATCH, FIELDS, DIM)
    weights = draw(PAIRS, DIM, DIM), draw(FIELDS - 1, DIM, DIM), draw(DIM, DIM), None
    return [(x, weight, tf32) for weight in weights]


_op = FusedOp("pairwise_product", _reference, _shapes, _samples)
