"""What a user would run without fastctr, each with its op's signature.

`NAME_usual` is the form that CTR libraries ship, and `NAME_tuned` the fastest plain PyTorch that we know.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def _pairs(x: Tensor, diagonal: bool = False) -> Tensor:
    return torch.triu_indices(x.shape[1], x.shape[1], 0 if diagonal else 1, device=x.device)


def bi_interaction_usual(x: Tensor) -> Tensor:
    return 0.5 * (x.sum(1).square() - x.square().sum(1))


def pairwise_inner_usual(x: Tensor, diagonal: bool = False) -> Tensor:
    i, j = _pairs(x, diagonal)
    return (x[:, i] * x[:, j]).sum(2)


def pairwise_inner_tuned(x: Tensor, diagonal: bool = False) -> Tensor:
    i, j = _pairs(x, diagonal)
    return (x @ x.mT).flatten(1).index_select(1, i * x.shape[1] + j)


def outer_projection_usual(x: Tensor, weight: Tensor) -> Tensor:
    s = x.sum(1)
    return torch.einsum("bmn,hmn->bh", torch.einsum("bm,bn->bmn", s, s), weight)


def outer_projection_tuned(x: Tensor, weight: Tensor) -> Tensor:
    s = x.sum(1)
    return (s[:, :, None] * s[:, None, :]).flatten(1) @ weight.flatten(1).T


def cin_layer_usual(hidden: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    products = (hidden[:, :, None] * x[:, None]).flatten(1, 2)
    return functional.conv1d(products, weight.flatten(1)[:, :, None], bias)


def cin_layer_tuned(hidden: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    products = hidden.mT.contiguous()[..., None] * x.mT.contiguous()[..., None, :]
    return functional.linear(products.flatten(2), weight.flatten(1), bias).mT


def cin_usual(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None = None,
    activation: str | None = None,
    split_half: bool = False,
) -> Tensor:
    hidden, kept = x, []
    for n, weight in enumerate(weights):
        maps = cin_layer_usual(hidden, x, weight, biases[n] if biases else None)
        maps = maps.relu() if activation else maps
        hidden, maps = maps.chunk(2, 1) if split_half and n < len(weights) - 1 else (maps, maps)
        kept.append(maps)
    return torch.cat(kept, 1).sum(2)


def cin_tuned(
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
