from collections.abc import Sequence

from torch import Tensor

from .. import reference
from ._dispatch import Arguments, FusedOp
from ._first_call import BATCH, DIM, FIELDS, WIDTH, Draw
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


def _samples(draw: Draw, tf32: bool) -> list[Arguments]:
    return [(draw(BATCH, FIELDS, DIM), draw(WIDTH, DIM, DIM), tf32)]


class _OuterProjection(FusedOp):
    """All fields have the same gradient. The kernel writes it once, and autograd gets it expanded."""

    def gradients(
        self, grad: Tensor, args: Arguments, saved: list[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        grads = super().gradients(grad, args, saved, wanted)
        return [grads[0].expand_as(args[0]), *grads[1:]] if wanted[0] else grads

    def grad_shapes(self, args: Arguments, saved: list[Tensor]) -> list[Sequence[int]]:
        x, weight, _ = args
        return [[x.shape[0], 1, x.shape[2]], weight.shape]


_op = _OuterProjection("outer_projection", _reference, _shapes, _samples)
