from typing import Any

from torch import Tensor
from torch.nn import functional

from ._row import FIELD_TILES, ODD_DIM, Row, at
from ._tensors import normal


def inputs(batch: int, fields: int, dim: int, heads: int, scale: float | None = None) -> dict[str, Any]:
    return {"qkv": normal(batch, fields, 3, heads, dim), "scale": scale}


def flops(batch: int, fields: int, dim: int, heads: int, **_: Any) -> float:
    return 12 * batch * heads * fields * fields * dim


def usual(qkv: Tensor, scale: float | None = None) -> Tensor:
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    scores = q @ k.mT * (qkv.shape[4] ** -0.5 if scale is None else scale)
    return (scores.softmax(3) @ v).transpose(1, 2).flatten(2)


def tuned(qkv: Tensor, scale: float | None = None) -> Tensor:
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    return functional.scaled_dot_product_attention(q, k, v, scale=scale).transpose(1, 2).flatten(2)


ROW = Row(
    "field_attention",
    models="AutoInt, Fi-GNN",
    inputs=inputs,
    flops=flops,
    usual=usual,
    tuned=tuned,
    configs=[at(512, 39, 32, heads=2), at(4096, 10, 8, heads=2)],
    options=[{}, {"scale": 0.3}],
    edges=[
        at(3, 0, 4),
        at(3, 4, 0),
        at(3, 4, 4, heads=0),
        at(19, 5, 3, heads=1),
        at(18, 39, 8, heads=7),  # on the CPU, more heads than are turned on their side at once
        at(5, 39, 32, heads=2),
        at(3, 67, 20, heads=3),  # more queries than a strip
    ],
    long_sums=[at(1, 2000, 2, heads=1), at(17, 3, 20_000, heads=1)],
    cuda_kernels=[
        *FIELD_TILES,
        {"dim": 24},
        ODD_DIM,
        at(1, 2, 4001, heads=1),  # needs scratch memory
    ],
)
