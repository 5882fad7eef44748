from typing import Any

import torch
from torch import Tensor

from ._row import Row, at
from ._tensors import normal, pair_count, pair_fields


def inputs(batch: int, fields: int, dim: int, kernel: str = "pair") -> dict[str, Any]:
    matrices = {"pair": [pair_count(fields)], "field": [max(fields - 1, 0)], "shared": []}
    weight = None if kernel == "identity" else normal(*matrices[kernel], dim, dim, fan_in=dim)
    return {"x": normal(batch, fields, dim), "weight": weight}


def flops(batch: int, fields: int, dim: int, kernel: str = "pair") -> float:
    if kernel == "pair":
        return 8 * batch * pair_count(fields) * dim * dim
    return 5 * batch * pair_count(fields) * dim + (0 if kernel == "identity" else 6 * batch * fields * dim**2)


def _projected_fields(x: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return x
    return x @ weight if weight.dim() == 2 else torch.einsum("bfd,fde->bfe", x[:, :-1], weight)


def _is_by_pair(x: Tensor, weight: Tensor) -> bool:
    return weight.dim() == 3 and len(weight) >= x.shape[1]


def usual(x: Tensor, weight: Tensor | None = None) -> Tensor:
    i, j = pair_fields(x)
    if weight is not None and _is_by_pair(x, weight):
        return torch.einsum("bpd,pde->bpe", x[:, i], weight) * x[:, j]
    return _projected_fields(x, weight)[:, i] * x[:, j]


def tuned(x: Tensor, weight: Tensor | None = None) -> Tensor:
    if weight is None or not _is_by_pair(x, weight):
        i, j = pair_fields(x)
        return _projected_fields(x, weight).index_select(1, i) * x.index_select(1, j)
    fields = x.transpose(0, 1).contiguous()
    blocks = weight.split(list(range(len(fields) - 1, 0, -1)))
    products = [(fields[i] @ block) * fields[i + 1 :] for i, block in enumerate(blocks)]
    return torch.cat([product.transpose(0, 1) for product in products], 1)


ROW = Row(
    "pairwise_product",
    models="FiBiNET",
    inputs=inputs,
    flops=flops,
    usual=usual,
    tuned=tuned,
    configs=[at(512, 39, 16)],
    options=[{"kernel": kernel} for kernel in ("identity", "shared", "field", "pair")],
    edges=[at(3, 0, 4), at(3, 4, 0), at(70, 23, 16), at(261, 11, 18), at(35, 3, 150)],
    cuda_kernels=[{"dim": dim, "kernel": kernel} for dim in (24, 6, 3) for kernel in ("field", "pair")],
)
