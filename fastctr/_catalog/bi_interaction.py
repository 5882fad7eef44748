from typing import Any

from torch import Tensor

from ._row import FIELD_WALKS, Row, at
from ._tensors import normal


def inputs(batch: int, fields: int, dim: int) -> dict[str, Any]:
    return {"x": normal(batch, fields, dim)}


def flops(batch: int, fields: int, dim: int) -> float:
    return 6 * batch * fields * dim


def usual(x: Tensor) -> Tensor:
    return 0.5 * (x.sum(1).square() - x.square().sum(1))


ROW = Row(
    "bi_interaction",
    models="FM, DeepFM, NFM",
    inputs=inputs,
    flops=flops,
    usual=usual,
    tuned=None,
    configs=[at(4096, 39, 16), at(4096, 10, 10)],
    edges=[at(3, 0, 4), at(3, 4, 0), at(2, 300, 257)],
    long_sums=[at(4, 20_000, 8)],
    cuda_kernels=FIELD_WALKS,
)
