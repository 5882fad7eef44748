from typing import Any

import torch
from torch import Tensor

from .. import ops
from . import _layers, _tiny
from ._swap import MATRIX_CROSS, Peer, has_fields, has_rank, lists_all_pairs

_CROSS = "torchrec.modules.crossnet"

peer = Peer(
    "TorchRec 1.9.2",
    left={
        f"{_CROSS}.CrossNet": MATRIX_CROSS,
        f"{_CROSS}.LowRankCrossNet": MATRIX_CROSS,
        "torchrec.models.dlrm.InteractionProjectionArch": MATRIX_CROSS,
        "torchrec.modules.deepfm.FactorizationMachine": "each scalar is a field, which our op runs no faster",
    },
)


@peer.swap(
    "torchrec.models.dlrm.InteractionArch",
    "8a0affad4ff4",
    tiny=_tiny.inner_product,
    relies_on=("__init__",),
    obstacle=lambda self: None if self.F > 0 else "it has no sparse features",
    usual_pairs=lambda self: lists_all_pairs(self.triu_indices, self.F + 1),
)
def _interaction(self: Any, dense_features: Tensor, sparse_features: Tensor) -> Any:
    """The dense vector is field 0, and also leads the result."""
    if not has_fields(sparse_features, self.F):
        return NotImplemented
    x = torch.cat((dense_features.unsqueeze(1), sparse_features), dim=1)
    return torch.cat((dense_features, ops.pairwise_inner(x)), dim=1)


@peer.swap(
    f"{_CROSS}.VectorCrossNet",
    "999824a458e0",
    obstacle=lambda self: _layers.depth_obstacle(self._num_layers, self.kernels),
)
def _cross(self: Any, input: Tensor) -> Any:
    if not has_rank(input, 2):
        return NotImplemented
    weights, biases = torch.stack(list(self.kernels)), torch.stack(list(self.bias))
    return _layers.uncast(ops.cross, input, weights.squeeze(2), biases.squeeze(2))


def _mixture_obstacle(self: Any) -> str | None:
    """Another activation might not act on each number alone."""
    if self._activation not in (torch.relu, torch.tanh, torch.sigmoid):
        return "its activation is not torch.relu, torch.tanh or torch.sigmoid"
    return _layers.mixture_obstacle(self._num_layers, self.U_kernels, self._num_experts, self.gates)


@peer.swap(f"{_CROSS}.LowRankMixtureCrossNet", "7d815f9daf12", obstacle=_mixture_obstacle)
def _mixture(self: Any, input: Tensor) -> Any:
    if not has_rank(input, 2):
        return NotImplemented
    steps = zip(self.V_kernels, self.C_kernels, self.U_kernels, self.bias, strict=True)
    return _layers.mixture_cross(input, steps, self.gates, self._activation)
