"""Most of RecBole's interactions are methods of a model, which also holds their parameters."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from . import _attention, _layers, _tiny
from ._swap import (
    MATRIX_CROSS,
    PAIR_VECTORS,
    Peer,
    altered,
    altered_convolutions,
    altered_unbiased,
    has_fields,
    has_rank,
)

_MODELS = "recbole.model.context_aware_recommender"
_SCORER = "recbole.model.layers.AttLayer"
_MLP = "recbole.model.layers.MLPLayers"
_FIELD_AWARE = f"{_MODELS}.ffm.FieldAwareFactorizationMachine"
_ACTIVATIONS = {"relu": "relu", "identity": None, "none": None}

peer = Peer(
    "RecBole 1.2.1",
    left={
        f"{_MODELS}.kd_dagfm.CrossNet": MATRIX_CROSS,
        _FIELD_AWARE: PAIR_VECTORS,
    },
)

peer.swap(f"{_MODELS}.fignn.GraphLayer", "eaef80bf8c91")(_layers.graph_layer)


@peer.swap("recbole.model.layers.BaseFactorizationMachine", "2ac3fa26f8e0", tiny=_tiny.pooling)
def _factorization_machine(self: Any, input_x: Tensor) -> Any:
    return _layers.factorization_machine(input_x, self.reduce_sum)


@peer.swap(f"{_MODELS}.pnn.InnerProductLayer", "68f4439d3d5c")
def _inner_product(self: Any, feat_emb: Tensor) -> Any:
    if not has_fields(feat_emb, self.num_feature_field):
        return NotImplemented
    return _layers.summing(ops.pairwise_inner, feat_emb)


@peer.swap(f"{_MODELS}.pnn.OuterProductLayer", "adfd6d19b334")
def _outer_product(self: Any, feat_emb: Tensor) -> Any:
    if not has_fields(feat_emb, self.num_feature_field):
        return NotImplemented
    return _layers.kernel_product(feat_emb, self.kernel)


@peer.swap(
    f"{_MODELS}.xdeepfm.xDeepFM",
    "02e03f5a1836",
    method="compressed_interaction_network",
    obstacle=lambda self: _layers.cin_obstacle(len(self.cin_layer_size), self.conv1d_list),
)
def _cin(self: Any, input_features: Tensor, activation: str = "ReLU") -> Any:
    if not has_rank(input_features, 3) or activation.lower() not in _ACTIVATIONS:
        return NotImplemented
    return _layers.cin(input_features, self.conv1d_list, _ACTIVATIONS[activation.lower()], not self.direct)


@peer.swap(
    f"{_MODELS}.kd_dagfm.CINComp",
    "07c5b71d759b",
    tiny=lambda self, x: _tiny.cin_layer(self.conv, x),
    obstacle=lambda self: altered_convolutions((self.conv,)),
)
def _cin_layer(self: Any, feature: Tensor, base: Tensor) -> Any:
    if not has_rank(base, 3):
        return NotImplemented
    conv = self.conv
    return ops.cin_layer(feature, base, conv.weight.view(conv.out_channels, -1, base.shape[1]), conv.bias)


@peer.swap(
    f"{_MODELS}.afm.AFM",
    "ac8cccb97249",
    method="afm_layer",
    relies_on=("build_cross", f"{_SCORER}.forward"),
    obstacle=lambda self: altered((self.attlayer,), _SCORER) or altered_unbiased((self.attlayer.w,)),
)
def _pair_attention(self: Any, infeature: Tensor) -> Any:
    if not has_fields(infeature, self.num_feature_field):
        return NotImplemented
    scorer = self.attlayer
    pooled = ops.pairwise_attention(infeature, scorer.w.weight, torch.zeros_like(scorer.h), scorer.h)
    return (self.dropout_layer(pooled) * self.p).sum(1, keepdim=True)


@peer.swap(
    f"{_MODELS}.dcn.DCN",
    "1e741ceb3b02",
    method="cross_network",
    obstacle=lambda self: _layers.depth_obstacle(self.cross_layer_num, self.cross_layer_w),
)
def _cross(self: Any, x_0: Tensor) -> Any:
    if not has_rank(x_0, 2):
        return NotImplemented
    weights, biases = torch.stack(list(self.cross_layer_w)), torch.stack(list(self.cross_layer_b))
    return _layers.uncast(ops.cross, x_0, weights, biases)


@peer.swap(
    f"{_MODELS}.fwfm.FwFM",
    "6ae3df8afc22",
    method="fwfm_layer",
    obstacle=lambda self: altered((self.dropout_layer,), nn.Dropout),
)
def _field_weighted(self: Any, infeature: Tensor) -> Any:
    """Dropout acts on the pairs' sum, [B,D]. Each product has two factors, so each takes the mask's root."""
    count, x = self.num_features, infeature
    if not has_fields(x, count):
        return NotImplemented
    if self.dropout_layer.training and self.dropout_layer.p:
        x = x * self.dropout_layer(x.new_ones(x.shape[0], 1, x.shape[2])).sqrt()
    fields = torch.tensor([self.feature2field[i] for i in range(count)], device=x.device)
    first, second = fields[torch.triu_indices(count, count, 1, device=x.device)]
    return (_layers.summing(ops.pairwise_inner, x) * self.weight[first, second, 0]).sum(1, keepdim=True)


@peer.swap(
    f"{_MODELS}.ffm.FFM",
    "2517a9378104",
    relies_on=(f"{_FIELD_AWARE}.forward",),
    obstacle=lambda self: altered((self.ffm,), _FIELD_AWARE),
    covers="ffm",
)
def _field_aware_model(self: Any, interaction: Any) -> Any:
    """The peer does the lookups, for its four kinds of feature. Several features may share a field."""
    layer = self.ffm
    tokens, numbers, token_lists, number_lists = self.get_ffm_input(interaction)
    by_field = layer._get_input_x_emb(
        layer._emb_token_ffm_input(tokens),
        layer._emb_float_ffm_input(numbers),
        layer._emb_token_seq_ffm_input(token_lists),
        layer._emb_float_seq_ffm_input(number_lists),
    )
    pairs = _layers.field_aware([by_field[layer.feature2field[j]] for j in range(layer.num_features)])
    return self.first_order_linear(interaction).squeeze(1) + pairs.sum(1)


@peer.swap(
    f"{_MODELS}.fignn.FiGNN",
    "5e284b94f4d7",
    method="fignn_layer",
    relies_on=("__init__",),
    obstacle=lambda self: altered_unbiased((self.W_attn,)),
)
def _graph_network(self: Any, in_feature: Tensor) -> Any:
    """Swapped whole for the sake of its edges, for which the peer builds a [B,F*F,2D] temporary."""
    if not has_fields(in_feature, self.num_feature_field):
        return NotImplemented
    x = self.dropout_layer(self.att_embedding(in_feature))
    state = nodes = (
        (_attention.multihead(self.self_attn, x) + self.v_res_embedding(in_feature)).relu().contiguous()
    )
    self.graph = _layers.attention_graph(self, nodes)  # users read it
    for step in range(self.n_layers - 1):
        messages = self.gnn[step](self.graph, state)
        state = self.gru_cell(messages.flatten(0, 1), state.flatten(0, 1)).view_as(nodes) + nodes
    return (self.mlp1(state).squeeze(2) * self.mlp2(state.flatten(1))).sum(1, keepdim=True)


@peer.swap(f"{_MODELS}.autoint.AutoInt", "f375984c1620", method="autoint_layer")
def _self_attention(self: Any, infeature: Tensor) -> Any:
    if not has_fields(infeature, self.num_feature_field):
        return NotImplemented
    residual = self.v_res_embedding(infeature) if self.has_residual else None
    attended = _attention.stacked_multiheads(self.self_attns, self.att_embedding(infeature), residual)
    return self.attn_fc(attended) + self.deep_predict_layer(self.mlp_layers(infeature.flatten(1)))


def _mixture_obstacle(self: Any) -> str | None:
    if not self.mixed:
        return MATRIX_CROSS
    return (
        _layers.mixture_obstacle(self.cross_layer_num, self.cross_layer_u, self.expert_num, self.gating)
        or altered((self.tanh,), nn.Tanh)
        or altered((self.softmax,), nn.Softmax)
    )


@peer.swap(f"{_MODELS}.dcnv2.DCNV2", "0d5b48f4de53", method="cross_network_mix", obstacle=_mixture_obstacle)
def _mixture(self: Any, x_0: Tensor) -> Any:
    if not has_rank(x_0, 2):
        return NotImplemented
    downs = [v.mT for v in self.cross_layer_v]
    steps = zip(downs, self.cross_layer_c, self.cross_layer_u, self.bias, strict=True)
    return _layers.mixture_cross(x_0, steps, self.gating)


def _scorer_obstacle(self: Any) -> str | None:
    block = self.att_mlp_layers
    if reason := altered((block,), _MLP) or altered((block.mlp_layers,), nn.Sequential):
        return reason
    if len(block.mlp_layers) < 2:
        return "its attention has no hidden layer"
    return altered((block.mlp_layers[1],), nn.Linear)


@peer.swap(
    "recbole.model.layers.SequenceAttLayer",
    "92231b14c2af",
    relies_on=(f"{_MLP}.forward",),
    obstacle=_scorer_obstacle,
)
def _target_attention(self: Any, queries: Tensor, keys: Tensor, keys_length: Tensor) -> Any:
    """As in the peer, scores are divided by the root of E, and under softmax an empty history gives NaN."""
    dropout, first, *rest = self.att_mlp_layers.mlp_layers
    if not _attention.is_target_and_history(queries, keys) or _attention.dropout_acts(dropout):
        return NotImplemented
    x = ops.target_projection(queries, keys, first.weight, first.bias)
    for layer in rest:
        x = layer(x)
    padding = (self.mask_mat >= keys_length.unsqueeze(1)).unsqueeze(1)
    weights = (
        self.dense(x).mT.masked_fill(padding, -torch.inf if self.softmax_stag else 0) / keys.shape[2] ** 0.5
    )
    weights = weights.softmax(2) if self.softmax_stag else weights
    return weights if self.return_seq_weight else weights @ keys
