from typing import Any

from torch import Tensor

from ._row import FIELD_TILES, ODD_DIM, Row, at
from ._tensors import normal, pair_fields


def inputs(batch: int, fields: int, dim: int, diagonal: bool = False) -> dict[str, Any]:
    return {
        "x": normal(batch, fields, dim),
        "diagonal": diagonal,
    }


def flops(batch: int, fields: int, dim: int, diagonal: bool = False) -> float:
    return 3 * batch * fields * (fields - 1 + 2 * diagonal) * dim


def usual(x: Tensor, diagonal: bool = False) -> Tensor:
    i, j = pair_fields(x, diagonal)
    return (x[:, i] * x[:, j]).sum(2)


def tuned(x: Tensor, diagonal: bool = False) -> Tensor:
    i, j = pair_fields(x, diagonal)
    return (x @ x.mT).flatten(1).index_select(1, i * x.shape[1] + j)


ROW = Row(
    "pairwise_inner",
    models="DLRM, inner PNN",
    inputs=inputs,
    flops=flops,
    usual=usual,
    tuned=tuned,
    configs=[at(4096, 39, 16), at(512, 27, 128), at(4096, 10, 10)],
    options=[{}, {"diagonal": True}],
    edges=[
        at(3, 0, 4),
        at(3, 4, 0),
        at(9, 300, 33),
        at(19, 39, 16),
        at(9, 48, 64),
        at(6, 64, 18),
        at(5, 49, 6),
        at(9, 17, 12),
    ],
    long_sums=[at(2, 6, 40_000)],
    cuda_kernels=[*FIELD_TILES, ODD_DIM],
)
