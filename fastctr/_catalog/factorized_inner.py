from typing import Any

from torch import Tensor

from ._row import FIELD_TILES, ODD_DIM, Row, at
from ._tensors import normal


def inputs(batch: int, fields: int, dim: int, width: int) -> dict[str, Any]:
    return {
        "x": normal(batch, fields, dim),
        "theta": normal(width, fields, fan_in=fields),
    }


def flops(batch: int, fields: int, dim: int, width: int) -> float:
    return 6 * batch * width * fields * dim


def usual(x: Tensor, theta: Tensor) -> Tensor:
    return (theta @ x).square().sum(2)


def tuned(x: Tensor, theta: Tensor) -> Tensor:
    return (x.mT.contiguous() @ theta.T).square().sum(1)


ROW = Row(
    "factorized_inner",
    models="factorized PNN",
    inputs=inputs,
    flops=flops,
    usual=usual,
    tuned=tuned,
    configs=[at(4096, 39, 16, width=128)],
    edges=[
        at(3, 0, 4),
        at(3, 4, 0),
        at(3, 4, 5, width=0),
        at(70, 3, 5, width=1),
        at(20, 5, 7, width=49),
        at(9, 3, 8, width=259),
        at(35, 39, 16, width=128),
        at(61, 57, 10, width=50),
        at(749, 7, 11, width=41),  # cuBLAS, in two chunks on a small GPU
        at(11, 20, 36, width=131),
        at(9, 50, 17, width=130),  # two tiles each of fields, columns and heads on a GPU
    ],
    long_sums=[at(4, 20_000, 4), at(4, 3, 40_000), at(9, 3, 4, width=20_000)],
    cuda_kernels=[*FIELD_TILES, ODD_DIM, {"batch": 64, "fields": 16, "dim": 128, "width": 16}],
)
