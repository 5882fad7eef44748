"""Its AFM pools before it attends, so only that model's FM layer is ours to run."""

from typing import Any

from torch import Tensor

from .. import ops
from . import _attention, _layers, _tiny
from ._swap import CROSS_STEP, MATRIX_CROSS, PAIR_VECTORS, Peer, altered_unbiased, has_rank

_LAYERS = "torch_rechub.basic.layers"

peer = Peer(
    "torch-rechub 0.9.0",
    left={
        f"{_LAYERS}.CrossLayer": CROSS_STEP,
        f"{_LAYERS}.CrossNetV2": MATRIX_CROSS,
    },
)

peer.swap(
    f"{_LAYERS}.CrossNetwork", "ae6a99640d58", tiny=_tiny.cross, obstacle=_layers.linear_cross_obstacle
)(_layers.linear_cross)
peer.swap(f"{_LAYERS}.CIN", "53e2188c87b9", tiny=_tiny.cin_layers, obstacle=_layers.field_major_cin_obstacle)(
    _layers.field_major_cin
)


@peer.swap(f"{_LAYERS}.FM", "6353493de69d", tiny=_tiny.pooling)
def _factorization_machine(self: Any, x: Tensor) -> Any:
    return _layers.factorization_machine(x, self.reduce_sum)


@peer.swap(f"{_LAYERS}.FFM", "789c89d573ce", obstacle=lambda self: None if self.reduce_sum else PAIR_VECTORS)
def _field_aware(self: Any, x: Tensor) -> Any:
    if not has_rank(x, 4) or x.shape[1:3] != (self.num_fields, self.num_fields):
        return NotImplemented
    return _layers.field_aware(x).unsqueeze(2)


@peer.swap(
    f"{_LAYERS}.CrossNetMix",
    "deb3c49ada35",
    obstacle=lambda self: _layers.mixture_obstacle(
        self.num_layers, self.u_list, self.num_experts, self.gating
    ),
)
def _mixture(self: Any, x: Tensor) -> Any:
    return _layers.squeezed_mixture(x, self.v_list, self.c_list, self.u_list, self.bias, self.gating)


@peer.swap(
    f"{_LAYERS}.BiLinearInteractionLayer",
    "906468fff3ec",
    obstacle=lambda self: _layers.linear_bilinear_obstacle(self.bilinear_layer),
)
def _bilinear(self: Any, x: Tensor) -> Any:
    return _layers.linear_bilinear(x, self.bilinear_layer, self.bilinear_type == "field_interaction")


@peer.swap(
    f"{_LAYERS}.InteractingLayer",
    "245b64ea0fc3",
    obstacle=lambda self: altered_unbiased((self.W_Q, self.W_K, self.W_V)),
)
def _self_attention(self: Any, x: Tensor) -> Any:
    if not has_rank(x, 3) or _attention.dropout_acts(self.dropout):
        return NotImplemented
    qkv = _attention.packed_heads(x, (self.W_Q.weight, self.W_K.weight, self.W_V.weight), self.num_heads)
    result = ops.field_attention(qkv, self.scale)
    return (result + self.W_Res(x) if self.residual and self.W_Res is not None else result).relu()


@peer.swap(
    "torch_rechub.models.ranking.din.ActivationUnit",
    "67ef4f12968a",
    relies_on=(f"{_LAYERS}.MLP.forward",),
    obstacle=lambda self: _attention.scorer_obstacle(self.attention, f"{_LAYERS}.MLP"),
)
def _target_attention(self: Any, history: Tensor, target: Tensor) -> Any:
    """As in the peer, there is no mask."""
    if not _attention.is_target_and_history(target, history):
        return NotImplemented
    weights = _attention.history_scores(target, history, list(self.attention.mlp))
    return ((weights.softmax(1) if self.use_softmax else weights).unsqueeze(2) * history).sum(1)
