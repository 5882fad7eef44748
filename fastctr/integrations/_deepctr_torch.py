from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from . import _layers, _tiny
from ._swap import MATRIX_CROSS, PAIR_VECTORS, Peer, altered, has_fields, has_rank

_LAYERS = "deepctr_torch.layers.interaction"
_IDENTITY = "deepctr_torch.layers.activation.Identity"

peer = Peer(
    "deepctr-torch 0.3.0",
    left={
        f"{_LAYERS}.BilinearInteraction": PAIR_VECTORS,
        f"{_LAYERS}.CrossNetMix": MATRIX_CROSS,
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


@peer.swap(
    f"{_LAYERS}.InnerProductLayer",
    "7b8e1d2f5156",
    obstacle=lambda self: None if self.reduce_sum else PAIR_VECTORS,
)
def _inner_product(self: Any, inputs: Sequence[Tensor]) -> Any:
    x = _join(inputs)
    return NotImplemented if x is None else _layers.summing(ops.pairwise_inner, x).unsqueeze(2)


@peer.swap(f"{_LAYERS}.OutterProductLayer", "413b48f8e492")
def _outer_product(self: Any, inputs: Sequence[Tensor]) -> Any:
    x = _join(inputs)
    return NotImplemented if x is None else _layers.kernel_product(x, self.kernel)


@peer.swap(f"{_LAYERS}.AFMLayer", "fb9d79210c75")
def _attention(self: Any, inputs: Sequence[Tensor]) -> Any:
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
