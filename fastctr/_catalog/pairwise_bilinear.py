import math
from typing import Any

import torch
from torch import Tensor

from . import pairwise_inner
from ._row import Row, at
from ._tensors import normal, pair_count, pair_fields


def inputs(batch: int, fields: int, dim: int, kernel: str = "full") -> dict[str, Any]:
    matrix = [dim] * {"scalar": 0, "diagonal": 1, "full": 2}[kernel]
    return {
        "x": normal(batch, fields, dim),
        "weight": normal(pair_count(fields), *matrix, fan_in=math.prod(matrix)),
    }


def flops(batch: int, fields: int, dim: int, kernel: str = "full") -> float:
    return 8 * batch * pair_count(fields) * dim * (dim if kernel == "full" else 1)


def usual(x: Tensor, weight: Tensor) -> Tensor:
    i, j = pair_fields(x)
    left = (x[:, i, :, None] * weight).sum(2) if weight.dim() == 3 else x[:, i] * weight.view(len(i), -1)
    return (left * x[:, j]).sum(2)


def tuned(x: Tensor, weight: Tensor) -> Tensor:
    if weight.dim() == 1:
        return pairwise_inner.tuned(x) * weight
    fields = x.transpose(0, 1).contiguous()
    rows = []
    for i, block in enumerate(weight.split(list(range(len(fields) - 1, 0, -1)))):
        left = fields[i] @ block if weight.dim() == 3 else fields[i] * block[:, None]
        rows.append((left * fields[i + 1 :]).sum(2))
    return torch.cat(rows).T


ROW = Row(
    "pairwise_bilinear",
    models="kernel PNN, FmFM",
    inputs=inputs,
    flops=flops,
    usual=usual,
    tuned=tuned,
    configs=[at(512, 39, 16)],
    options=[{"kernel": "scalar"}, {"kernel": "diagonal"}, {"kernel": "full"}],
    edges=[
        at(3, 0, 4),
        at(3, 4, 0),
        at(15, 5, 7),
        at(16, 3, 64),
        at(70, 39, 16),
        at(261, 11, 18, kernel="full"),
        at(35, 19, 8, kernel="full"),
    ],
    long_sums=[at(b, 3, 20_000, kernel=k) for b in (4, 17) for k in ("scalar", "diagonal")],
    cuda_kernels=[{"kernel": "full", "dim": dim} for dim in (6, 3)],
)
