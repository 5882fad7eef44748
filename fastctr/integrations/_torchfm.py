from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import ops
from . import _attention, _layers, _tiny
from ._swap import PAIR_VECTORS, Peer, altered, altered_biased, has_rank

_FIELD_AWARE = "torchfm.layer.FieldAwareFactorizationMachine"

peer = Peer("torchfm 0.7.0", left={_FIELD_AWARE: PAIR_VECTORS})

peer.swap(
    "torchfm.layer.CrossNetwork", "ae6a99640d58", tiny=_tiny.cross, obstacle=_layers.linear_cross_obstacle
)(_layers.linear_cross)
peer.swap(
    "torchfm.layer.CompressedInteractionNetwork",
    "53e2188c87b9",
    tiny=_tiny.cin_layers,
    obstacle=_layers.field_major_cin_obstacle,
)(_layers.field_major_cin)


@peer.swap("torchfm.layer.FactorizationMachine", "6353493de69d", tiny=_tiny.pooling)
def _factorization_machine(self: Any, x: Tensor) -> Any:
    return _layers.factorization_machine(x, self.reduce_sum)


@peer.swap("torchfm.layer.InnerProductNetwork", "3a0655d89b94")
def _inner_product(self: Any, x: Tensor) -> Any:
    return _layers.summing(ops.pairwise_inner, x) if has_rank(x, 3) else NotImplemented


@peer.swap("torchfm.layer.OuterProductNetwork", "5a29592281b4")
def _outer_product(self: Any, x: Tensor) -> Any:
    return _layers.kernel_product(x, self.kernel) if has_rank(x, 3) else NotImplemented


def _attention_obstacle(self: Any) -> str | None:
    return altered_biased(self.attention) or altered_biased(self.projection)


@peer.swap("torchfm.layer.AttentionalFactorizationMachine", "fff9062b3c71", obstacle=_attention_obstacle)
def _pair_attention(self: Any, x: Tensor) -> Any:
    """As in the peer, both dropouts stay on in eval mode."""
    if not has_rank(x, 3):
        return NotImplemented
    hidden, score = self.attention, self.projection
    # The softmax cancels the score's bias, but DistributedDataParallel and weight decay need its gradient.
    projection = torch.add(score.weight.view(-1), score.bias, alpha=0)
    mask = _layers.dropout_mask(x, self.dropouts[0])
    pooled = ops.pairwise_attention(x, hidden.weight, hidden.bias, projection, mask)
    return self.fc(functional.dropout(pooled, self.dropouts[1]))


def _field_aware_obstacle(self: Any) -> str | None:
    if reason := altered((self.ffm,), _FIELD_AWARE) or altered(self.ffm.embeddings, nn.Embedding):
        return reason
    for table in self.ffm.embeddings:
        if table.padding_idx is not None or table.max_norm or table.scale_grad_by_freq or table.sparse:
            return "it would bypass an Embedding with padding_idx, max_norm, scale_grad_by_freq or sparse"
    return None


@peer.swap(
    "torchfm.model.ffm.FieldAwareFactorizationMachineModel",
    "521938a9a322",
    relies_on=(f"{_FIELD_AWARE}.forward",),
    obstacle=_field_aware_obstacle,
    covers="ffm",
)
def _field_aware_model(self: Any, x: Tensor) -> Any:
    """The layer's own result is the [B,P,D] temporary, so the model that sums it is swapped."""
    if not isinstance(x, Tensor) or x.dim() != 2:
        return NotImplemented
    ids = x + torch.as_tensor(self.ffm.offsets, device=x.device)
    pairs = _layers.lookup_pairs([table.weight for table in self.ffm.embeddings], ids)
    return (self.linear(x).squeeze(1) + pairs.sum(1)).sigmoid()


@peer.swap("torchfm.model.afi.AutomaticFeatureInteractionModel", "a21dca6e63c5")
def _self_attention_model(self: Any, x: Tensor) -> Any:
    """AutoInt's layers are torch's own, so the model that calls them is swapped."""
    if not isinstance(x, Tensor) or x.dim() != 2:
        return NotImplemented
    e = self.embedding(x)
    residual = self.V_res_embedding(e) if self.has_residual else None
    attended = _attention.stacked_multiheads(self.self_attns, self.atten_embedding(e), residual)
    return (self.linear(x) + self.attn_fc(attended) + self.mlp(e.flatten(1))).squeeze(1).sigmoid()
