from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from . import _layers
from ._swap import MATRIX_CROSS, Peer, has_fields, has_rank

_CROSS = "torchrec.modules.crossnet"

peer = Peer(
    "TorchRec 1.9.2",
    left={
        f"{_CROSS}.CrossNet": MATRIX_CROSS,
        f"{_CROSS}.LowRankCrossNet": MATRIX_CROSS,
        f"{_CROSS}.LowRankMixtureCrossNet": MATRIX_CROSS,
        "torchrec.models.dlrm.InteractionProjectionArch": MATRIX_CROSS,
    },
)


@peer.swap(
    "torchrec.models.dlrm.InteractionArch",
    "8a0affad4ff4",
    relies_on=("__init__",),
    obstacle=lambda self: None if self.F > 0 else "it has no sparse features",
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


@peer.swap("torchrec.modules.deepfm.FactorizationMachine", "c1b0dbec3e71")
def _factorization_machine(self: Any, embeddings: Sequence[Tensor]) -> Any:
    """Every scalar is a field of its own."""
    x = torch.cat([embedding.flatten(1) for embedding in embeddings], dim=1)
    return _layers.factorization_machine(x.unsqueeze(2), summed=False)
