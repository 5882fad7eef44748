from torch import Tensor

from .. import reference
from ._dispatch import Arguments, FusedOp
from ._first_call import BATCH, DIM, FIELDS, WIDTH, Draw
from ._precision import conv_tf32
from ._shapes import Shapes


def cin_layer(hidden: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The sum over k, f of weight[h,k,f] hidden_k * x_f, plus bias: one layer of xDeepFM's CIN.

    Args:
        hidden: [B,K,D]. Passing `x` itself, as a first layer does, halves the work.
        x: [B,F,D]
        weight: [H,K,F]
        bias: [H]

    Returns:
        [B,H,D]
    """
    return _op(None if hidden is x else hidden, x, weight, bias, conv_tf32())


def _reference(hidden: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, tf32: bool) -> Tensor:
    return reference.cin_layer(x if hidden is None else hidden, x, weight, bias)


def _shapes(
    hidden: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, tf32: bool
) -> list[list[int]]:
    shapes = Shapes("cin_layer", "x", x)
    shapes.check("x", x, "BFD")
    shapes.check("hidden", x if hidden is None else hidden, "BKD")
    shapes.check("weight", weight, "HKF")
    if weight.numel() == 0:
        shapes.fail("weight must not be empty")
    if bias is not None:
        shapes.check("bias", bias, "H")
    return [shapes.of("BHD")]


def _samples(draw: Draw, tf32: bool) -> list[Arguments]:
    x, hidden = draw(BATCH, FIELDS, DIM), draw(BATCH, WIDTH, DIM)
    return [
        (None, x, draw(WIDTH, FIELDS, FIELDS), None, tf32),
        (hidden, x, draw(WIDTH, WIDTH, FIELDS), draw(WIDTH), tf32),
    ]


_op = FusedOp("cin_layer", _reference, _shapes, _samples, batched=("hidden", "x"))
