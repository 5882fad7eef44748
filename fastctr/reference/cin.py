from collections.abc import Sequence

import torch
from torch import Tensor


def cin_layer(hidden: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The sum over k, f of W[h,k,f] hidden_k * x_f, plus bias: [B,K,D], [B,F,D], [H,K,F], [H] -> [B,H,D]."""
    products = hidden.transpose(1, 2)[:, :, :, None] * x.transpose(1, 2)[:, :, None, :]
    maps = torch.nn.functional.linear(products.flatten(2), weight.flatten(1), bias)
    return maps.transpose(1, 2).contiguous()


def cin(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None = None,
    activation: str | None = None,
    split_half: bool = False,
) -> Tensor:
    """A stack of `cin_layer`, with its maps summed over D and concatenated: [B,F,D] -> [B,maps]."""
    if activation not in (None, "relu"):
        raise ValueError(f'cin: activation must be None or "relu", got {activation!r}')
    hidden, pooled = x, []
    for layer, weight in enumerate(weights):
        hidden = maps = cin_layer(hidden, x, weight, biases[layer] if biases else None)
        if activation == "relu":
            hidden = maps = maps.relu()
        if split_half and layer < len(weights) - 1:
            hidden, maps = maps.chunk(2, dim=1)
        pooled.append(maps.sum(2))
    return torch.cat(pooled, dim=1)
