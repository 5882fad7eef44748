from typing import Any

import torch
from torch import Tensor

from ._row import FIELD_TILES, ODD_DIM, Row, at
from ._tensors import normal


def inputs(batch: int, fields: int, dim: int) -> dict[str, Any]:
    return {
        "h": normal(batch, fields, dim),
        "adjacency": normal(batch, fields, fields).softmax(2),
        "w_out": normal(fields, dim, dim, fan_in=dim),
        "w_in": normal(fields, dim, dim, fan_in=dim),
    }


def flops(batch: int, fields: int, dim: int) -> float:
    return 6 * batch * fields * dim * (2 * dim + fields)


def usual(h: Tensor, adjacency: Tensor, w_out: Tensor, w_in: Tensor) -> Tensor:
    sent = (w_out @ h[..., None]).squeeze(3)
    return (w_in @ (adjacency @ sent)[..., None]).squeeze(3)


def tuned(h: Tensor, adjacency: Tensor, w_out: Tensor, w_in: Tensor) -> Tensor:
    sent = torch.einsum("fed,bfd->bfe", w_out, h)
    return torch.einsum("fed,bfd->bfe", w_in, adjacency @ sent)


ROW = Row(
    "graph_propagate",
    models="Fi-GNN",
    inputs=inputs,
    flops=flops,
    usual=usual,
    tuned=tuned,
    configs=[at(512, 39, 16)],
    edges=[
        at(3, 0, 4),
        at(3, 4, 0),
        at(12, 5, 7),
        at(13, 3, 64),
        at(131, 3, 105),  # large weights, and two blocks of samples on the CPU
        at(137, 2, 128),
        at(37, 39, 16),
        at(19, 23, 40),
        at(17, 57, 10),
        at(391, 12, 16),  # two chunks of samples on a small GPU
    ],
    long_sums=[at(1, 2000, 2)],
    cuda_kernels=[*FIELD_TILES, *({"dim": dim} for dim in (18, 34, 50)), ODD_DIM],
)
