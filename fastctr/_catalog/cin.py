from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import cin_layer
from ._row import Row, at
from ._tensors import normal


def _weight_shapes(fields: int, layers: Sequence[int], split_half: bool) -> list[tuple[int, int, int]]:
    in_maps = [fields, *(size // 2 if split_half else size for size in layers[:-1])]
    return [(h, k, fields) for h, k in zip(layers, in_maps, strict=True)]


def inputs(
    batch: int,
    fields: int,
    dim: int,
    layers: Sequence[int],
    bias: bool = False,
    activation: str | None = None,
    split_half: bool = False,
) -> dict[str, Any]:
    return {
        "x": normal(batch, fields, dim),
        "weights": [normal(h, k, f, fan_in=k * f) for h, k, f in _weight_shapes(fields, layers, split_half)],
        "biases": [normal(size) for size in layers] if bias else None,
        "activation": activation,
        "split_half": split_half,
    }


def flops(
    batch: int,
    fields: int,
    dim: int,
    layers: Sequence[int],
    bias: bool = False,
    activation: str | None = None,
    split_half: bool = False,
) -> float:
    """With the first layer folded to a triangle, and maps that are only pooled summed over D first."""
    total = 0.0
    for n, (h, k, f) in enumerate(_weight_shapes(fields, layers, split_half)):
        terms = f * (f + 1) / 2 if n == 0 else k * f
        only_pooled = 0 if activation else h if n == len(layers) - 1 else h // 2 if split_half else 0
        total += terms * ((h - only_pooled) * dim + (only_pooled + dim if only_pooled else 0))
    return 6 * batch * total


def usual(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None = None,
    activation: str | None = None,
    split_half: bool = False,
) -> Tensor:
    hidden, kept = x, []
    for n, weight in enumerate(weights):
        maps = cin_layer.usual(hidden, x, weight, biases[n] if biases else None)
        maps = maps.relu() if activation else maps
        hidden, maps = maps.chunk(2, 1) if split_half and n < len(weights) - 1 else (maps, maps)
        kept.append(maps)
    return torch.cat(kept, 1).sum(2)


def tuned(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None = None,
    activation: str | None = None,
    split_half: bool = False,
) -> Tensor:
    """Stays in [B,D,maps] throughout, and sums a linear last layer over D before its weight."""
    first = hidden = x.mT.contiguous()
    pooled = []
    for n, weight in enumerate(weights):
        bias, last = biases[n] if biases else None, n == len(weights) - 1
        if last and activation is None:
            bias = None if bias is None else bias * x.shape[2]
            pooled.append(functional.linear((hidden.mT @ first).flatten(1), weight.flatten(1), bias))
            break
        maps = functional.linear(
            (hidden[..., None] * first[..., None, :]).flatten(2), weight.flatten(1), bias
        )
        maps = maps.relu() if activation else maps
        hidden, maps = maps.chunk(2, 2) if split_half and not last else (maps, maps)
        pooled.append(maps.sum(1))
    return torch.cat(pooled, 1)


ROW = Row(
    "cin",
    models="xDeepFM",
    inputs=inputs,
    flops=flops,
    usual=usual,
    tuned=tuned,
    configs=[
        at(512, 39, 16, layers=(128, 128)),
        at(512, 39, 16, layers=(128, 128), activation="relu"),
        at(4096, 10, 10, layers=(32, 32, 32)),
    ],
    options=[
        {},
        {"bias": True, "activation": "relu"},
        {"bias": True, "split_half": True},
        {"activation": "relu", "split_half": True},
    ],
    kinked=lambda config: config.get("activation") == "relu",
    edges=[
        at(20, 4, 5, layers=(1,)),
        at(3, 4, 5, layers=(2, 2, 2, 1)),
        at(35, 10, 10, layers=(16, 18, 16)),
        at(70, 9, 8, layers=(34, 13)),
        at(261, 24, 2, layers=(24, 5)),
        at(77, 63, 2, layers=(2,), activation=None),  # several chunks of pooled samples on a small GPU
        at(9, 3, 8, layers=(260, 259), activation=None),
        at(18, 39, 16, layers=(128, 128), activation=None),
        # A GPU's sheets: ragged in k, f, D, maps and samples.
        at(131, 17, 18, layers=(20, 130), activation=None),
        at(70, 19, 6, layers=(33,), activation=None),
        at(5, 6, 44, layers=(42, 6)),  # a GPU's tiles of columns cut the samples
    ],
    long_sums=[at(2, 3, 40_000)],
    cuda_kernels=[{"layers": (4, 40), "activation": None}, {"layers": (3,), "dim": 44, "activation": "relu"}],
)
