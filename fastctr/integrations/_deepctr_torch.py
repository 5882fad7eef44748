from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from . import _attention, _layers, _tiny
from ._swap import MATRIX_CROSS, PAIR_VECTORS, Peer, altered, has_fields, has_rank

_LAYERS = "deepctr_torch.layers.interaction"
_DNN = "deepctr_torch.layers.core.DNN"
_IDENTITY = "deepctr_torch.layers.activation.Identity"

peer = Peer(
    "deepctr-torch 0.3.0",
    left={
        "deepctr_torch.models.onn.ONN": PAIR_VECTORS,
    },
)


def _join(inputs: Sequence[Tensor]) -> Tensor | None:
    """F of [B,1,D] -> [B,F,D]. None for anything else."""
    x = torch.cat(list(inputs), dim=1)
    return x if has_fields(x, len(inputs)) else None


@peer.swap(f"{_LAYERS}.FM", "a2106df220d8", tiny=_tiny.pooling)
def _factorization_machine(self: Any, inputs: Tensor) -> Any:
    return _layers.factorization_machine(inputs, summed=True)


@peer.swap(f"{_LAYERS}.BiInteractionPooling", "a33e37a2867d", tiny=_tiny.pooling)
def _bi_interaction(self: Any, inputs: Tensor) -> Any:
    return _layers.summing(ops.bi_interaction, inputs).unsqueeze(1) if has_rank(inputs, 3) else NotImplemented


@peer.swap(f"{_LAYERS}.InnerProductLayer", "7b8e1d2f5156")
def _inner_product(self: Any, inputs: Sequence[Tensor]) -> Any:
    x = _join(inputs)
    if x is None:
        return NotImplemented
    if not self.reduce_sum:
        return _layers.uncast(ops.pairwise_product, x)
    return _layers.summing(ops.pairwise_inner, x).unsqueeze(2)


@peer.swap(f"{_LAYERS}.OutterProductLayer", "413b48f8e492")
def _outer_product(self: Any, inputs: Sequence[Tensor]) -> Any:
    x = _join(inputs)
    return NotImplemented if x is None else _layers.kernel_product(x, self.kernel)


@peer.swap(f"{_LAYERS}.AFMLayer", "fb9d79210c75")
def _pair_attention(self: Any, inputs: Sequence[Tensor]) -> Any:
    x = _join(inputs)
    if x is None:
        return NotImplemented
    pooled, weights = ops.pairwise_attention(
        x, self.attention_W.t(), self.attention_b, self.projection_h.squeeze(1), return_weights=True
    )
    self.normalized_att_score = weights.unsqueeze(2)  # users read it
    return self.dropout(pooled) @ self.projection_p


@peer.swap(
    f"{_LAYERS}.CIN",
    "c3d55de409cf",
    relies_on=(f"{_IDENTITY}.forward",),
    obstacle=lambda self: _layers.cin_obstacle(len(self.layer_size), self.conv1ds),
)
def _cin(self: Any, inputs: Tensor) -> Any:
    activation = self.activation
    if not has_rank(inputs, 3) or not isinstance(activation, nn.Module):
        return NotImplemented
    if not altered((activation,), nn.ReLU):
        return _layers.cin(inputs, self.conv1ds, "relu", self.split_half)
    if not altered((activation,), _IDENTITY):
        return _layers.cin(inputs, self.conv1ds, None, self.split_half)
    hidden, pooled = inputs, []
    for layer, conv in enumerate(self.conv1ds, 1):
        weight = conv.weight.view(conv.out_channels, -1, inputs.shape[1])
        hidden = maps = activation(ops.cin_layer(hidden, inputs, weight, conv.bias))
        if self.split_half and layer < len(self.layer_size):
            hidden, maps = maps.chunk(2, dim=1)
        pooled.append(maps.sum(2))
    return torch.cat(pooled, dim=1)


def _cross_obstacle(self: Any) -> str | None:
    if self.parameterization != "vector":
        return MATRIX_CROSS
    return _layers.depth_obstacle(self.layer_num, self.kernels)


@peer.swap(f"{_LAYERS}.CrossNet", "bc771c80d7c5", obstacle=_cross_obstacle)
def _cross(self: Any, inputs: Tensor) -> Any:
    if not has_rank(inputs, 2):
        return NotImplemented
    return _layers.uncast(ops.cross, inputs, self.kernels.squeeze(2), self.bias.squeeze(2))


@peer.swap(
    f"{_LAYERS}.CrossNetMix",
    "8aea4cde0cfa",
    obstacle=lambda self: _layers.mixture_obstacle(
        self.layer_num, self.U_list, self.num_experts, self.gating
    ),
)
def _mixture(self: Any, inputs: Tensor) -> Any:
    return _layers.squeezed_mixture(inputs, self.V_list, self.C_list, self.U_list, self.bias, self.gating)


@peer.swap(
    f"{_LAYERS}.BilinearInteraction",
    "7366e95ab23d",
    obstacle=lambda self: _layers.linear_bilinear_obstacle(self.bilinear),
)
def _bilinear(self: Any, inputs: Tensor) -> Any:
    return _layers.linear_bilinear(inputs, self.bilinear, self.bilinear_type == "interaction")


def _scale(self: Any) -> float:
    return self.att_embedding_size**-0.5 if self.scaling else 1.0


class _LastWeights:
    """`normalized_att_scores`, [H,B,F,F], which users read. The op never forms them, so a reader does."""

    def __get__(self, layer: Any, kind: type) -> Any:
        if layer is None:
            return self
        q, k, _ = layer._last_heads.permute(2, 3, 0, 1, 4)
        return (q @ k.mT * _scale(layer)).softmax(3)


@peer.swap(f"{_LAYERS}.InteractingLayer", "395a9378688c", members={"normalized_att_scores": _LastWeights()})
def _self_attention(self: Any, inputs: Tensor) -> Any:
    if not has_rank(inputs, 3):
        return NotImplemented
    weights = self.W_Query.t(), self.W_key.t(), self.W_Value.t()
    self._last_heads = _attention.packed_heads(inputs, weights, self.head_num)
    self.__dict__.pop("normalized_att_scores", None)  # those that the peer's own code left
    result = ops.field_attention(self._last_heads, _scale(self))
    return (result + inputs @ self.W_Res if self.use_res else result).relu()


@peer.swap(
    "deepctr_torch.layers.core.LocalActivationUnit",
    "5194ad90045a",
    relies_on=(f"{_DNN}.forward",),
    obstacle=lambda self: altered((self.dnn,), _DNN) or altered((self.dnn.linears[0],), nn.Linear),
)
def _history_scores(self: Any, query: Tensor, user_behavior: Tensor) -> Any:
    """As in the peer, the statistics of Dice take in the padding."""
    if not has_fields(query, 1) or not _attention.is_target_and_history(query[:, 0], user_behavior):
        return NotImplemented
    dnn = self.dnn
    x = ops.target_projection(query[:, 0], user_behavior, dnn.linears[0].weight, dnn.linears[0].bias)
    for n, linear in enumerate(dnn.linears):
        x = linear(x) if n else x
        x = dnn.dropout(dnn.activation_layers[n](dnn.bn[n](x) if dnn.use_bn else x))
    return self.dense(x)
