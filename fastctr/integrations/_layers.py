"""Our ops in the layouts that several peers share. No large weight is copied where a view will do."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import ops
from ..ops._dispatch import autocast_dtype
from ._swap import altered, altered_convolutions, altered_unbiased, has_rank


def uncast(op: Callable[..., Tensor], x: Tensor, *weights: Tensor) -> Tensor:
    """An op that the peer writes as elementwise arithmetic, which promotes dtypes and ignores autocast."""
    for weight in weights:
        if weight.dtype != x.dtype:
            dtype = functools.reduce(torch.promote_types, [w.dtype for w in weights], x.dtype)
            return uncast(op, x.to(dtype), *[w.to(dtype) for w in weights])
    if autocast_dtype(x) is None:
        return op(x, *weights)
    with torch.autocast(x.device.type, enabled=False):
        return op(x, *weights)


def summing(op: Callable[..., Tensor], x: Tensor, *weights: Tensor) -> Tensor:
    """The same, where the peer ends with `torch.sum`."""
    return uncast(op, _as_summed(x), *weights)


def _as_summed(x: Tensor) -> Tensor:
    """CUDA's autocast, unlike the CPU's, takes sums in float32."""
    return x.float() if x.is_cuda and x.dtype != torch.float64 and autocast_dtype(x) else x


def factorization_machine(x: Tensor, summed: bool) -> Any:
    """[B,F,D] -> [B,D], or its sum [B,1]."""
    if not has_rank(x, 3):
        return NotImplemented
    pooled = summing(ops.bi_interaction, x)
    return pooled.sum(1, keepdim=True) if summed else pooled


def kernel_product(x: Tensor, kernel: Tensor) -> Tensor:
    """The kernel is [D,P,D] with the later field's axis first, or [P,D], or [P,1]."""
    if kernel.dim() == 3:
        dim = kernel.shape[0]
        if dim > 16 and x.is_cpu and not torch.compiler.is_compiling() and 8 * x.shape[0] <= dim:
            return summing(_kernel_product_as_stored, x, kernel)
        kernel = kernel.flatten(1).t().contiguous().view(-1, dim, dim)  # one copy serves the backward too
    elif kernel.shape[1] == 1:
        kernel = kernel.squeeze(1)
    return summing(ops.pairwise_bilinear, x, kernel)


def _kernel_product_as_stored(x: Tensor, kernel: Tensor) -> Tensor:
    """For a large D and few samples, where transposing the kernel would cost more than the op saves."""
    fields = x.transpose(0, 1)
    first, second = (
        fields.index_select(0, i) for i in torch.triu_indices(len(fields), len(fields), 1, device=x.device)
    )
    return (torch.bmm(second, kernel.transpose(0, 1)) * first).sum(2).t().contiguous()


def bilinear(x: Tensor, weight: Tensor, by_pair: bool) -> Any:
    """FiBiNET's products, by matrices that are [in,out]: one for all, or a stack for the fields or the pairs.

    Peers multiply by x last, so under autocast the result keeps its dtype.
    """
    if not has_rank(x, 3) or (fields := x.shape[1]) < 2:
        return NotImplemented
    if weight.dim() == 3:
        count = fields * (fields - 1) // 2 if by_pair else fields - 1
        if len(weight) < count or (by_pair and len(weight) > count):
            return NotImplemented
        weight = weight[:count]
    products = ops.pairwise_product(x, weight)
    return products.to(torch.promote_types(products.dtype, x.dtype))


def linear_bilinear(x: Tensor, layers: Any, by_pair: bool) -> Any:
    """The same from a Linear, or from a list of them. The last field's own gets no gradient."""
    if not has_rank(x, 3) or x.shape[1] < 2:
        return NotImplemented
    if not isinstance(layers, nn.ModuleList):
        return bilinear(x, layers.weight.t(), by_pair)
    used: list[Any] = list(layers) if by_pair else list(layers)[: x.shape[1] - 1]
    return bilinear(x, torch.stack([layer.weight for layer in used]).mT, by_pair)


def linear_bilinear_obstacle(layers: Any) -> str | None:
    return altered_unbiased(layers if isinstance(layers, nn.ModuleList) else (layers,))


def mixture_cross(
    x: Tensor,
    steps: Iterable[tuple[Tensor, Tensor, Tensor, Tensor]],
    gates: Any,
    activation: Callable[[Tensor], Tensor] = torch.tanh,
) -> Tensor:
    """DCN V2's mixture of M experts as two large products a step, with no result for each expert.

    A step has V [M,r,N], C [M,r,r], U [M,N,r] and the bias [N,1]. `gates` is a Linear for each expert, or
    None. Their shares add up to 1, so the bias comes out of the sum.
    """
    first = x
    if gates is not None:
        gate_weight = torch.cat([gate.weight for gate in gates])
        gate_bias = None if gates[0].bias is None else torch.cat([gate.bias for gate in gates])
    for down, core, up, bias in steps:
        h = activation(functional.linear(x, down.flatten(0, 1))).unflatten(1, core.shape[:2])
        h = activation(torch.einsum("ben,emn->bem", h, core))
        if gates is not None:
            h = h * functional.linear(x, gate_weight, gate_bias).softmax(1).unsqueeze(2)
        x = torch.addcmul(x, first, torch.addmm(bias.squeeze(1), h.flatten(1), up.mT.flatten(0, 1)))
    return x


def mixture_obstacle(depth: int, layers: Any, experts: int, gates: Any) -> str | None:
    if reason := depth_obstacle(depth, layers) or altered(gates or (), nn.Linear):
        return reason
    if len(layers[0]) != experts or (experts if gates is None else len(gates)) != experts:
        return f"it runs {experts} of its {len(layers[0])} experts"
    if len({gate.bias is None for gate in gates or ()}) > 1:
        return "only some of its gates have a bias"
    return None


def squeezed_mixture(x: Tensor, downs: Any, cores: Any, ups: Any, biases: Any, gates: Any) -> Any:
    """That of deepctr-torch, FuxiCTR and torch-rechub: V is [M,N,r], and a batch of one loses its axis."""
    if not has_rank(x, 2):
        return NotImplemented
    return mixture_cross(x, zip((v.mT for v in downs), cores, ups, biases, strict=True), gates).squeeze()


def dropout_mask(x: Tensor, rate: float) -> Tensor | None:
    """[B,P], from the random numbers that dropout would draw for the pairs' attention weights."""
    batch, fields, _ = x.shape
    return functional.dropout(x.new_ones(batch, fields * (fields - 1) // 2), rate) if rate else None


def cin(x: Tensor, convolutions: Any, activation: str | None, split_half: bool) -> Tensor:
    """CIN whose input channel is k * F + f, and whose first half goes on: our own convention."""
    weights = [conv.weight.view(conv.out_channels, -1, x.shape[1]) for conv in convolutions]
    return ops.cin(x, weights, [conv.bias for conv in convolutions], activation, split_half)


def field_major_layer(hidden: Tensor, x: Tensor, conv: Any) -> Tensor:
    """A CIN layer whose input channel is f * K + k. Its operands change places, so its weight need not."""
    return ops.cin_layer(x, hidden, conv.weight.view(conv.out_channels, x.shape[1], -1), conv.bias)


def field_major_cin(self: Any, x: Tensor) -> Any:
    """The CIN of torchfm and torch-rechub, in which the second half goes on."""
    if not has_rank(x, 3):
        return NotImplemented
    hidden, pooled = x, []
    for layer, conv in enumerate(self.conv_layers, 1):
        hidden = maps = field_major_layer(hidden, x, conv).relu_()
        if self.split_half and layer < self.num_layers:
            maps, hidden = maps.split(maps.shape[1] // 2, dim=1)
        pooled.append(maps.sum(2))
    return self.fc(torch.cat(pooled, dim=1))


def field_major_cin_obstacle(self: Any) -> str | None:
    return cin_obstacle(self.num_layers, self.conv_layers)


def cin_obstacle(depth: int, convolutions: Any) -> str | None:
    return depth_obstacle(depth, convolutions) or altered_convolutions(convolutions)


def depth_obstacle(depth: int, layers: Any) -> str | None:
    if depth == 0:
        return "it has no layers"
    return None if depth == len(layers) else f"it runs {depth} of its {len(layers)} layers"


def linear_cross(self: Any, x: Tensor) -> Any:
    """The cross network of torchfm and torch-rechub, whose weights are in Linear layers."""
    if not has_rank(x, 2):
        return NotImplemented
    return uncast(ops.cross, x, torch.cat([w.weight for w in self.w]), torch.stack(list(self.b)))


def linear_cross_obstacle(self: Any) -> str | None:
    linears = self.w
    return depth_obstacle(self.num_layers, linears) or altered_unbiased(linears)


def field_aware(vectors: Tensor | Sequence[Tensor]) -> Tensor:
    """<v[i,j], v[j,i]> for each pair, of vectors already looked up: [B,F,F,D], or a [B,F,D] for each j.

    They serve as a table in which each sample's field has a row of its own.
    """
    packed = isinstance(vectors, Tensor)
    lead = vectors if isinstance(vectors, Tensor) else vectors[0]
    batch, fields = lead.shape[:2]
    if batch == 0:  # a table must not be empty
        return lead.flatten(1).sum(1, keepdim=True).expand(0, fields * (fields - 1) // 2)
    rows = torch.arange(batch * fields, device=lead.device).view(batch, fields)
    return lookup_pairs(lead.flatten(0, 1) if packed else [v.flatten(0, 1) for v in vectors], rows)


def lookup_pairs(table: Tensor | list[Tensor], ids: Tensor) -> Tensor:
    """`field_aware_inner`, with a result that autocast does not narrow."""
    if autocast_dtype(ids) is None:
        return ops.field_aware_inner(table, ids)
    with torch.autocast(ids.device.type, enabled=False):
        pairs = ops.field_aware_inner(table, ids)
    return _as_summed(pairs)


def graph_layer(self: Any, g: Tensor, h: Tensor) -> Any:
    """The messages of Fi-GNN, in FuxiCTR and RecBole."""
    if not has_rank(h, 3):
        return NotImplemented
    return ops.graph_propagate(h, g, self.W_out, self.W_in) + self.bias_p


def attention_graph(self: Any, x: Tensor) -> Tensor:
    """Fi-GNN's edges, [B,F,F]. A score is linear in [x_i, x_j], so it is the sum of one for each end."""
    batch, fields, dim = x.shape
    source, target = functional.linear(x, self.W_attn.weight.view(2, dim)).unbind(2)
    scores = self.leaky_relu((source[:, :, None] + target[:, None, :]).reshape(batch, fields * fields, 1))
    loops = torch.eye(fields, dtype=torch.bool, device=x.device)
    return scores.view(batch, fields, fields).masked_fill(loops, -torch.inf).softmax(2)
