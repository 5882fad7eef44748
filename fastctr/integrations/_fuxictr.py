from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from . import _layers, _tiny
from ._swap import (
    CROSS_STEP,
    MATRIX_CROSS,
    PAIR_VECTORS,
    Peer,
    altered,
    altered_unbiased,
    has_fields,
    has_rank,
    is_upper_triangle,
)

_LAYERS = "fuxictr.pytorch.layers.interactions"
_CROSS_STEP = f"{_LAYERS}.cross_net.CrossInteraction"
INNER_PRODUCT = f"{_LAYERS}.inner_product.InnerProductInteraction"

peer = Peer(
    "FuxiCTR 2.3.10",
    left={
        f"{_LAYERS}.bilinear_interaction.BilinearInteraction": PAIR_VECTORS,
        f"{_LAYERS}.bilinear_interaction.BilinearInteractionV2": PAIR_VECTORS,
        f"{_LAYERS}.cross_net.CrossNetMix": MATRIX_CROSS,
        f"{_LAYERS}.cross_net.CrossNetV2": MATRIX_CROSS,
        _CROSS_STEP: CROSS_STEP,
    },
)


def _is_tiny(self: Any, x: Tensor) -> bool:
    return (_tiny.inner_product if self._output_type == "inner_product" else _tiny.pooling)(self, x)


def _inner_product_obstacle(self: Any) -> str | None:
    return PAIR_VECTORS if self._output_type == "elementwise_product" else None


@peer.swap(
    INNER_PRODUCT,
    "e621d2644cc6",
    tiny=_is_tiny,
    relies_on=("__init__",),
    obstacle=_inner_product_obstacle,
    usual_pairs=lambda self: self._output_type != "inner_product" or is_upper_triangle(self.triu_mask, 1),
)
def _inner_product(self: Any, feature_emb: Tensor) -> Any:
    if self._output_type != "inner_product":
        return _layers.factorization_machine(feature_emb, summed=self._output_type == "product_sum")
    fields = self.triu_mask.shape[0]
    if not has_fields(feature_emb, fields) or 2 * self.interaction_units != fields * (fields - 1):
        return NotImplemented
    return ops.pairwise_inner(feature_emb)


def _cin_obstacle(self: Any) -> str | None:
    return _layers.cin_obstacle(len(self.cin_hidden_units), self.cin_layer.values())


@peer.swap(
    f"{_LAYERS}.compressed_interaction_net.CompressedInteractionNet", "ca9224b68e7c", obstacle=_cin_obstacle
)
def _cin(self: Any, feature_emb: Tensor) -> Any:
    """With no activation, the last layer's products can be summed over D before its weight meets them."""
    if not has_rank(feature_emb, 3):
        return NotImplemented
    *inner, last = self.cin_layer.values()
    hidden, pooled = feature_emb, []
    for conv in inner:
        hidden = _layers.field_major_layer(hidden, feature_emb, conv)
        pooled.append(hidden.sum(2))
    sums = torch.bmm(feature_emb, hidden.transpose(1, 2)).flatten(1)
    pooled.append(functional.linear(sums, last.weight.squeeze(2), last.bias * feature_emb.shape[2]))
    return self.fc(torch.cat(pooled, dim=1))


def _cross_obstacle(self: Any) -> str | None:
    steps = self.cross_net
    return (
        _layers.depth_obstacle(self.num_layers, steps)
        or altered(steps, _CROSS_STEP)
        or altered_unbiased([step.weight for step in steps])
    )


@peer.swap(
    f"{_LAYERS}.cross_net.CrossNet",
    "ee324bf04036",
    tiny=_tiny.cross,
    relies_on=(f"{_CROSS_STEP}.forward",),
    obstacle=_cross_obstacle,
    covers="cross_net",
)
def _cross(self: Any, X_0: Tensor) -> Any:
    if not has_rank(X_0, 2):
        return NotImplemented
    steps = self.cross_net
    weights = torch.cat([step.weight.weight for step in steps])
    return _layers.uncast(ops.cross, X_0, weights, torch.stack([step.bias for step in steps]))
