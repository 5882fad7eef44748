"""The models in FuxiCTR's repository. They have no fixed module, so only name and code identify them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import ops
from . import _attention, _layers, _tiny
from ._fuxictr import INNER_PRODUCT
from ._swap import (
    Peer,
    altered,
    altered_biased,
    altered_unbiased,
    has_fields,
    has_rank,
    is_upper_triangle,
    lists_all_pairs,
)

_DOT_PRODUCT = "fuxictr.pytorch.layers.attentions.dot_product_attention.ScaledDotProductAttention"

peer = Peer("the model zoo of FuxiCTR 2.3.10", left={})

peer.swap("GraphLayer", "eaef80bf8c91")(_layers.graph_layer)


@peer.swap(
    "FiGNN_Layer",
    "1cd7c6e2871f",
    method="build_graph_with_attention",
    relies_on=("__init__",),
    obstacle=lambda self: altered_unbiased((self.W_attn,)),
)
def _graph(self: Any, feature_emb: Tensor) -> Any:
    if not has_fields(feature_emb, self.num_fields):
        return NotImplemented
    return _layers.attention_graph(self, feature_emb)


def _pairs_without_diagonal(vectors: Tensor) -> Tensor:
    """[B,F,F-1,D] -> [B,P]. Flattened, a square is its other entries in runs of F between its diagonal's."""
    batch, fields, _, dim = vectors.shape
    runs = functional.pad(vectors.reshape(batch, fields - 1, fields * dim), (dim, 0))
    return _layers.field_aware(functional.pad(runs.flatten(1), (0, dim)).view(batch, fields, fields, dim))


@peer.swap("ONN", "0fc95895ae03", method="field_aware_interaction")
def _onn(self: Any, field_aware_emb_list: Sequence[Tensor]) -> Any:
    vectors = torch.stack(list(field_aware_emb_list), dim=2)
    if not has_rank(vectors, 4) or vectors.shape[1:3] != (self.num_fields, self.num_fields - 1):
        return NotImplemented
    return _pairs_without_diagonal(vectors)


@peer.swap("FFM", "bd32328d07d6", method="ffm_interaction")
def _ffm(self: Any, field_wise_emb_list: Sequence[Tensor]) -> Any:
    pairs = _onn(self, field_wise_emb_list)
    return pairs if pairs is NotImplemented else pairs.sum(1, keepdim=True)


@peer.swap(
    "FFMv2",
    "a917c6acf656",
    tiny=_tiny.field_aware,
    method="ffm_interaction",
    relies_on=("__init__",),
    usual_pairs=lambda self: (
        is_upper_triangle(self.triu_mask, 0) and is_upper_triangle(self.tril_mask.t(), 1)
    ),
)
def _ffm_v2(self: Any, field_wise_emb: Tensor) -> Any:
    if not has_rank(field_wise_emb, 4):
        return NotImplemented
    return _pairs_without_diagonal(field_wise_emb).sum(1, keepdim=True)


@peer.swap(
    "ONNv2",
    "f43f98324590",
    tiny=_tiny.field_aware,
    method="ffm_interaction",
    relies_on=("__init__",),
    usual_pairs=lambda self: is_upper_triangle(self.triu_mask, 1),
)
def _onn_v2(self: Any, field_wise_emb: Tensor) -> Any:
    return _layers.field_aware(field_wise_emb) if has_rank(field_wise_emb, 4) else NotImplemented


@peer.swap(
    "FmFM",
    "0b9ac77f5286",
    relies_on=("__init__",),
    usual_pairs=lambda self: lists_all_pairs(self.triu_index, self.feature_map.num_fields),
)
def _field_matrixed(self: Any, inputs: Any) -> Any:
    features = self.get_inputs(inputs)
    pairs = _layers.summing(ops.pairwise_bilinear, self.embedding_layer(features), self.interaction_weight)
    return {"y_pred": self.output_activation(pairs.sum(1, keepdim=True) + self.lr_layer(features))}


def _attention_obstacle(self: Any) -> str | None:
    scorer = self.attention
    if reason := altered((self.product_layer,), INNER_PRODUCT) or altered((scorer,), nn.Sequential):
        return reason
    if len(scorer) != 4:
        return "its attention network has other layers than those it was built with"
    hidden, relu, score, softmax = scorer
    return (
        altered_biased(hidden)
        or altered((relu,), nn.ReLU)
        or altered_unbiased((score,))
        or altered((softmax,), nn.Softmax)
        or altered((self.dropout1,), nn.Dropout)
    )


@peer.swap(
    "AFM",
    "a6036584704c",
    relies_on=("__init__", f"{INNER_PRODUCT}.__init__", f"{INNER_PRODUCT}.forward"),
    obstacle=_attention_obstacle,
    usual_pairs=lambda self: lists_all_pairs(self.product_layer.triu_index, self.feature_map.num_fields),
    covers="product_layer",
)
def _pair_attention(self: Any, inputs: Any) -> Any:
    features = self.get_inputs(inputs)
    x = self.embedding_layer(features)
    if self.use_attention:
        hidden, _, score, _ = self.attention
        mask = _layers.dropout_mask(x, self.dropout1.p if self.dropout1.training else 0)
        pooled = ops.pairwise_attention(x, hidden.weight, hidden.bias, score.weight.view(-1), mask)
        pairs = self.weight_p(self.dropout2(pooled))
    else:
        pairs = _layers.factorization_machine(x, summed=True)
    return {"y_pred": self.output_activation(self.lr_layer(features) + pairs)}


@peer.swap(
    "MultiHeadSelfAttention",
    "20c2c3e57cff",
    relies_on=(f"{_DOT_PRODUCT}.forward",),
    obstacle=lambda self: (
        altered_unbiased((self.W_q, self.W_k, self.W_v)) or altered((self.dot_attention,), _DOT_PRODUCT)
    ),
)
def _self_attention(self: Any, X: Tensor) -> Any:
    """AutoInt's. Its `scale` divides, and by default there is none."""
    if not has_rank(X, 3) or _attention.dropout_acts(self.dot_attention.dropout):
        return NotImplemented
    qkv = _attention.packed_heads(X, (self.W_q.weight, self.W_k.weight, self.W_v.weight), self.num_heads)
    result = ops.field_attention(qkv, 1 / (self.scale or 1))
    if self.use_residual:
        result = (result + (X if self.W_res is None else self.W_res(X))).to(result.dtype)
    return (result if self.layer_norm is None else self.layer_norm(result)).relu()
