from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..reference import target_projection as usual
from ._row import Row, at
from ._tensors import normal


def inputs(batch: int, fields: int, dim: int, width: int, bias: bool = True) -> dict[str, Any]:
    """`fields` is the length of the history."""
    return {
        "query": normal(batch, dim),
        "keys": normal(batch, fields, dim),
        "weight": normal(width, 4 * dim, fan_in=4 * dim),
        "bias": normal(width) if bias else None,
    }


def flops(batch: int, fields: int, dim: int, width: int, **_: Any) -> float:
    return 6 * batch * fields * dim * width


def tuned(query: Tensor, keys: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    of_query, of_key, of_difference, of_product = weight.chunk(4, 1)
    own = torch.addcmul((of_key - of_difference).T, query[:, :, None], of_product.T)
    return torch.baddbmm(functional.linear(query, of_query + of_difference, bias)[:, None], keys, own)


ROW = Row(
    "target_projection",
    models="DIN",
    inputs=inputs,
    flops=flops,
    usual=usual,
    tuned=tuned,
    configs=[at(512, 50, 64, width=64)],
    options=[{"bias": False}, {"bias": True}],
    edges=[
        at(3, 0, 4),
        at(3, 4, 4, width=0),
        at(19, 1, 16, width=1),
        at(5, 50, 64, width=64),
        at(37, 10, 32, width=80),
        at(3, 261, 20, width=36),
        at(3, 5, 70, width=259),
    ],
    long_sums=[at(2, 20_000, 2), at(2, 3, 20_000), at(2, 3, 2, width=20_000)],
    cuda_kernels=[{}],
)
