from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ._row import ODD_DIM, Row, at
from ._tensors import normal, pair_count, pair_fields


def inputs(
    batch: int, fields: int, dim: int, width: int, scale: bool = False, return_weights: bool = False
) -> dict[str, Any]:
    return {
        "x": normal(batch, fields, dim),
        "weight": normal(width, dim, fan_in=dim),
        "bias": normal(width),
        "projection": normal(width, fan_in=width),
        "scale": 2 * torch.rand(batch, pair_count(fields)) if scale else None,
        "return_weights": return_weights,
    }


def flops(batch: int, fields: int, dim: int, width: int, **_: Any) -> float:
    return 6 * batch * pair_count(fields) * dim * width


def usual(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    scale: Tensor | None = None,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    i, j = pair_fields(x)
    products = x[:, i] * x[:, j]
    weights = (functional.linear(products, weight, bias).relu() @ projection).softmax(1)
    pooled = ((weights if scale is None else weights * scale)[:, :, None] * products).sum(1)
    return (pooled, weights) if return_weights else pooled


def tuned(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    scale: Tensor | None = None,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    i, j = pair_fields(x)
    products = x.index_select(1, i) * x.index_select(1, j)
    weights = (functional.linear(products, weight, bias).relu_() @ projection).softmax(1)
    pooled = ((weights if scale is None else weights * scale)[:, None] @ products).squeeze(1)
    return (pooled, weights) if return_weights else pooled


ROW = Row(
    "pairwise_attention",
    models="AFM",
    inputs=inputs,
    flops=flops,
    usual=usual,
    tuned=tuned,
    configs=[at(512, 39, 16, width=16)],
    options=[{}, {"scale": True, "return_weights": True}],
    kinked=lambda config: True,
    edges=[
        at(3, 0, 4),
        at(20, 6, 5, width=1),
        at(5, 20, 8, width=17),  # 190 pairs, and then 210: on both sides of a slab
        at(5, 21, 8, width=32),
        at(3, 5, 6, width=259),
        at(9, 39, 16, width=16),
        at(3, 12, 64, width=64),
        at(53, 9, 6, width=3),  # a GPU's warps take several samples each
        at(5, 33, 22, width=19),
        at(67, 14, 7, width=5),  # samples in the CPU's lanes, with ragged tiles and slabs
    ],
    long_sums=[at(4, 400, 4), at(4, 4, 20_000), at(4, 4, 4, width=20_000)],
    cuda_kernels=[{"dim": 6}, {"dim": 6, "width": 18}, {"dim": 18}, ODD_DIM],
)
