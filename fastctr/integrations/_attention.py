"""Self-attention over fields and DIN's attention, in the layouts that several peers share."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import ops
from ._swap import altered, has_rank


def packed_heads(x: Tensor, weights: Sequence[Tensor], heads: int) -> Tensor:
    """[B,F,3,H,D] in one product, from the weights of the queries, keys and values, each [H*D,in]."""
    return functional.linear(x, torch.cat(list(weights))).unflatten(2, (3, heads, -1))


def dropout_acts(dropout: Any) -> bool:
    """Whether a peer's dropout, at a place inside one of our ops, would act now."""
    return dropout is not None and bool(altered((dropout,), nn.Dropout) or (dropout.training and dropout.p))


def multihead(attention: Any, x: Tensor) -> Tensor:
    """What an `nn.MultiheadAttention` gives for the self-attention of x [B,F,E], batch first."""
    is_plain = not altered((attention,), nn.MultiheadAttention) and attention.in_proj_weight is not None
    if not is_plain or attention.bias_k is not None or attention.add_zero_attn or _drops_now(attention):
        if getattr(attention, "batch_first", False):
            return attention(x, x, x)[0]
        x = x.transpose(0, 1)
        return attention(x, x, x)[0].transpose(0, 1)
    qkv = functional.linear(x, attention.in_proj_weight, attention.in_proj_bias)
    heads = ops.field_attention(qkv.unflatten(2, (3, attention.num_heads, -1)))
    return functional.linear(heads, attention.out_proj.weight, attention.out_proj.bias)


def _drops_now(attention: nn.MultiheadAttention) -> bool:
    return attention.training and attention.dropout > 0


def stacked_multiheads(attentions: Iterable[Any], x: Tensor, residual: Tensor | None) -> Tensor:
    """AutoInt as torchfm and RecBole have it, flattened: one residual and one ReLU after all the layers."""
    for attention in attentions:
        x = multihead(attention, x)
    return (x if residual is None else x + residual).relu().flatten(1)


def is_target_and_history(query: Any, keys: Any) -> bool:
    """Whether they are [B,E] and [B,T,E]. Under autocast the two may differ in dtype."""
    if not has_rank(query, 2) or not has_rank(keys, 3) or query.dtype != keys.dtype:
        return False
    return query.shape == (keys.shape[0], keys.shape[2])


def history_scores(query: Tensor, keys: Tensor, layers: Sequence[Any]) -> Tensor:
    """[B,T], from an MLP that starts with a Linear and takes a row for each slot, padding included."""
    first, *rest = layers
    x = ops.target_projection(query, keys, first.weight, first.bias).flatten(0, 1)
    for layer in rest:
        x = layer(x)
    return x.view(keys.shape[:2])


def scorer_obstacle(block: Any, kind: str) -> str | None:
    """For such an MLP, which is the `mlp` of a block of that kind."""
    return (
        altered((block,), kind) or altered((block.mlp,), nn.Sequential) or altered((block.mlp[0],), nn.Linear)
    )
