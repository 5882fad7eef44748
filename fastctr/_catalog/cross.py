from typing import Any

import torch
from torch import Tensor

from ._row import Row
from ._tensors import normal


def inputs(batch: int, features: int, depth: int) -> dict[str, Any]:
    return {
        "x": normal(batch, features),
        "weights": normal(depth, features, fan_in=features),
        "biases": normal(depth, features),
    }


def flops(batch: int, features: int, depth: int) -> float:
    return 6 * batch * features * (depth + 1)


def usual(x: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    y = x
    for weight, bias in zip(weights, biases, strict=True):
        y = x * (y @ weight)[:, None] + bias + y
    return y


def tuned(x: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """The kernel's algebra: the result is a number times x, plus the biases."""
    products, offsets = x @ weights.T, ((biases.cumsum(0) - biases) * weights).sum(1)
    gain = torch.ones_like(products[:, 0])
    for layer in range(len(weights)):
        gain = gain * (1 + products[:, layer]) + offsets[layer]
    return torch.addcmul(biases.sum(0), x, gain[:, None])


ROW = Row(
    "cross",
    models="DCN",
    inputs=inputs,
    flops=flops,
    usual=usual,
    tuned=tuned,
    configs=[{"batch": 4096, "features": 624, "depth": 4}],
    edges=[
        {"batch": 3, "features": 0},
        {"batch": 6, "features": 31, "depth": 1},
        {"batch": 24, "features": 33, "depth": 4},
        {"batch": 25, "features": 255, "depth": 5},
        {"batch": 49, "features": 624, "depth": 4},
        {"batch": 13, "features": 19, "depth": 9},
        {"batch": 5, "features": 4099, "depth": 2},
        {"batch": 27, "features": 4100, "depth": 5},  # CUDA's sums outgrow shared memory
    ],
    long_sums=[{"batch": 9, "features": 70_000}],
    cuda_kernels=[{"features": 20}, {"features": 19}],
)
