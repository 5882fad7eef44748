from typing import Any

import torch
from torch import Tensor

from ._row import FIELD_WALKS, Row, at
from ._tensors import normal


def inputs(batch: int, fields: int, dim: int, width: int) -> dict[str, Any]:
    return {
        "x": normal(batch, fields, dim),
        "weight": normal(width, dim, dim, fan_in=dim * dim),
    }


def flops(batch: int, fields: int, dim: int, width: int) -> float:
    return 3 * batch * width * dim * (dim + 1)


def usual(x: Tensor, weight: Tensor) -> Tensor:
    s = x.sum(1)
    return torch.einsum("bmn,hmn->bh", torch.einsum("bm,bn->bmn", s, s), weight)


def tuned(x: Tensor, weight: Tensor) -> Tensor:
    s = x.sum(1)
    return (s[:, :, None] * s[:, None, :]).flatten(1) @ weight.flatten(1).T


ROW = Row(
    "outer_projection",
    models="outer PNN",
    inputs=inputs,
    flops=flops,
    usual=usual,
    tuned=tuned,
    configs=[at(4096, 39, 16, width=128), at(4096, 39, 64, width=64)],
    edges=[
        at(3, 0, 4),
        at(70, 3, 5, width=1),
        at(5, 3, 24, width=259),
        at(70, 3, 8, width=259),
        at(260, 5, 16, width=128),
        at(65, 2, 64, width=33),
    ],
    long_sums=[at(8, 20_000, 4), at(40, 2, 3, width=20_000)],
    cuda_kernels=FIELD_WALKS,
)
