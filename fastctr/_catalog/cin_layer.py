from typing import Any

from torch import Tensor
from torch.nn import functional

from ._row import Row, at
from ._tensors import normal


def inputs(batch: int, fields: int, dim: int, maps: int, width: int, bias: bool = False) -> dict[str, Any]:
    return {
        "hidden": normal(batch, maps, dim),
        "x": normal(batch, fields, dim),
        "weight": normal(width, maps, fields, fan_in=maps * fields),
        "bias": normal(width) if bias else None,
    }


def flops(batch: int, fields: int, dim: int, maps: int, width: int, bias: bool = False) -> float:
    return 6 * batch * width * maps * fields * dim


def usual(hidden: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    products = (hidden[:, :, None] * x[:, None]).flatten(1, 2)
    return functional.conv1d(products, weight.flatten(1)[:, :, None], bias)


def tuned(hidden: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    products = hidden.mT.contiguous()[..., None] * x.mT.contiguous()[..., None, :]
    return functional.linear(products.flatten(2), weight.flatten(1), bias).mT


ROW = Row(
    "cin_layer",
    models="ONCF",
    inputs=inputs,
    flops=flops,
    usual=usual,
    tuned=tuned,
    configs=[at(512, 39, 16, maps=128, width=128)],
    options=[{}, {"bias": True}],
    edges=[
        at(3, 4, 0),
        at(20, 4, 5, maps=1, width=1),
        at(2, 7, 5, maps=41, width=259),
        at(9, 3, 8, maps=259, width=13),
        at(9, 5, 8, maps=3, width=259),
        at(35, 9, 16, maps=32, width=32),
        at(9, 5, 8, maps=11, width=50),
        at(9, 5, 16, maps=11, width=100),
        at(93, 2, 17, maps=3, width=259),  # several chunks of columns on a small GPU
        at(18, 39, 16, maps=128, width=128),
    ],
    long_sums=[at(1, 3, 40_000), at(9, 150, 8, maps=150), at(9, 3, 8, width=20_000)],
    cuda_kernels=[{"width": width} for width in (5, 40, 100)],
)
