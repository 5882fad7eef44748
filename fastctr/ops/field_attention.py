from torch import Tensor

from .. import reference
from ._dispatch import Arguments, FusedOp
from ._first_call import BATCH, DIM, FIELDS, Draw
from ._precision import matmul_tf32
from ._shapes import Shapes


def field_attention(qkv: Tensor, scale: float | None = None) -> Tensor:
    """Self-attention over the fields, as in AutoInt: softmax(q k^T / sqrt(D)) v for each of H heads.

    Args:
        qkv: [B,F,3,H,D], the queries, keys and values as one linear layer gives them
        scale: the factor of q k^T, in place of 1 / sqrt(D)

    Returns:
        [B,F,H*D], with the heads side by side
    """
    return _op(qkv, scale, matmul_tf32())


def _reference(qkv: Tensor, scale: float | None, tf32: bool) -> Tensor:
    return reference.field_attention(qkv, scale)


def _shapes(qkv: Tensor, scale: float | None, tf32: bool) -> list[list[int]]:
    shapes = Shapes("field_attention", "qkv", qkv)
    shapes.check("qkv", qkv, "BF3HD")
    shapes.sizes["N"] = qkv.shape[3] * qkv.shape[4]
    return [shapes.of("BFN")]


def _samples(draw: Draw, tf32: bool) -> list[Arguments]:
    return [(draw(BATCH, FIELDS, 3, 2, DIM), None, tf32)]


_op = FusedOp("field_attention", _reference, _shapes, _samples, batched=("qkv",))
