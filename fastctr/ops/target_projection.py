from torch import Tensor

from .. import reference
from ._dispatch import Arguments, FusedOp
from ._first_call import BATCH, DIM, FIELDS, WIDTH, Draw
from ._precision import matmul_tf32
from ._shapes import Shapes


def target_projection(query: Tensor, keys: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The first layer of DIN's attention, Linear([q; k; q - k; q * k]), which never forms that input.

    Args:
        query: [B,E], the candidate
        keys: [B,T,E], its history
        weight: [H,4E], as in `nn.Linear`
        bias: [H]

    Returns:
        [B,T,H]
    """
    return _op(query, keys, weight, bias, matmul_tf32())


def _reference(query: Tensor, keys: Tensor, weight: Tensor, bias: Tensor | None, tf32: bool) -> Tensor:
    return reference.target_projection(query, keys, weight, bias)


def _shapes(query: Tensor, keys: Tensor, weight: Tensor, bias: Tensor | None, tf32: bool) -> list[list[int]]:
    shapes = Shapes("target_projection", "query", query)
    shapes.check("query", query, "BE")
    shapes.check("keys", keys, "BTE")
    if query.shape[1] == 0:
        shapes.fail("query must have at least one feature")
    shapes.sizes["K"] = 4 * query.shape[1]
    shapes.check("weight", weight, "HK")
    if bias is not None:
        shapes.check("bias", bias, "H")
    return [shapes.of("BTH")]


def _samples(draw: Draw, tf32: bool) -> list[Arguments]:
    return [(draw(BATCH, DIM), draw(BATCH, FIELDS, DIM), draw(WIDTH, 4 * DIM), draw(WIDTH), tf32)]


_op = FusedOp("target_projection", _reference, _shapes, _samples, batched=("query", "keys"))
