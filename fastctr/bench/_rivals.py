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


def pairwise_bilinear_usual(x: Tensor, weight: Tensor) -> Tensor:
    i, j = _pairs(x)
    left = (x[:, i, :, None] * weight).sum(2) if weight.dim() == 3 else x[:, i] * weight.view(len(i), -1)
    return (left * x[:, j]).sum(2)


def pairwise_bilinear_tuned(x: Tensor, weight: Tensor) -> Tensor:
    if weight.dim() == 1:
        return pairwise_inner_tuned(x) * weight
    fields = x.transpose(0, 1).contiguous()
    rows = []
    for i, block in enumerate(weight.split(list(range(len(fields) - 1, 0, -1)))):
        left = fields[i] @ block if weight.dim() == 3 else fields[i] * block[:, None]
        rows.append((left * fields[i + 1 :]).sum(2))
    return torch.cat(rows).T


def factorized_inner_usual(x: Tensor, theta: Tensor) -> Tensor:
    return (theta @ x).square().sum(2)


def factorized_inner_tuned(x: Tensor, theta: Tensor) -> Tensor:
    return (x.mT.contiguous() @ theta.T).square().sum(1)


def field_aware_inner_usual(
    table: Tensor | Sequence[Tensor],
    ids: Tensor,
    values: Tensor | None = None,
    pairs: Tensor | None = None,
    slots: Sequence[int] | None = None,
) -> Tensor:
    if isinstance(table, Tensor):
        e = functional.embedding(ids, table.flatten(1)).unflatten(2, table.shape[1:])
    else:
        e = torch.stack([functional.embedding(ids, column) for column in table], 2)
    e = e if values is None else e * values[:, :, None, None]
    e = e if slots is None else torch.stack([field.sum(1) for field in e.split(list(slots), 1)], 1)
    i, j = _pairs(e) if pairs is None else pairs
    return (e[:, i, j] * e[:, j, i]).sum(2)


def field_aware_inner_tuned(
    table: Tensor | Sequence[Tensor],
    ids: Tensor,
    values: Tensor | None = None,
    pairs: Tensor | None = None,
    slots: Sequence[int] | None = None,
) -> Tensor:
    """Looks up only the vectors that the pairs use, where each is one row of one table."""
    if slots is not None or not isinstance(table, Tensor):
        return field_aware_inner_usual(table, ids, values, pairs, slots)
    _, fields, dim = table.shape
    i, j = _pairs(ids) if pairs is None else pairs
    rows = torch.stack([ids[:, i] * fields + j, ids[:, j] * fields + i]).flatten()
    left, right = table.flatten(0, 1).index_select(0, rows).view(2, len(ids), len(i), dim)
    products = (left * right).sum(2)
    return products if values is None else products * values[:, i] * values[:, j]


def pairwise_attention_usual(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    scale: Tensor | None = None,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    i, j = _pairs(x)
    products = x[:, i] * x[:, j]
    weights = (functional.linear(products, weight, bias).relu() @ projection).softmax(1)
    pooled = ((weights if scale is None else weights * scale)[:, :, None] * products).sum(1)
    return (pooled, weights) if return_weights else pooled


def pairwise_attention_tuned(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    projection: Tensor,
    scale: Tensor | None = None,
    return_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    i, j = _pairs(x)
    products = x.index_select(1, i) * x.index_select(1, j)
    weights = (functional.linear(products, weight, bias).relu_() @ projection).softmax(1)
    pooled = ((weights if scale is None else weights * scale)[:, None] @ products).squeeze(1)
    return (pooled, weights) if return_weights else pooled


def cross_usual(x: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    y = x
    for weight, bias in zip(weights, biases, strict=True):
        y = x * (y @ weight)[:, None] + bias + y
    return y


def cross_tuned(x: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """The kernel's algebra: the result is a number times x, plus the biases."""
    products, offsets = x @ weights.T, ((biases.cumsum(0) - biases) * weights).sum(1)
    gain = torch.ones_like(products[:, 0])
    for layer in range(len(weights)):
        gain = gain * (1 + products[:, layer]) + offsets[layer]
    return torch.addcmul(biases.sum(0), x, gain[:, None])


def graph_propagate_usual(h: Tensor, adjacency: Tensor, w_out: Tensor, w_in: Tensor) -> Tensor:
    sent = (w_out @ h[..., None]).squeeze(3)
    return (w_in @ (adjacency @ sent)[..., None]).squeeze(3)


def graph_propagate_tuned(h: Tensor, adjacency: Tensor, w_out: Tensor, w_in: Tensor) -> Tensor:
    sent = torch.einsum("fed,bfd->bfe", w_out, h)
    return torch.einsum("fed,bfd->bfe", w_in, adjacency @ sent)
