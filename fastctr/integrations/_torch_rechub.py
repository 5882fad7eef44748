"""Its AFM pools before it attends, so only that model's FM layer is ours to run."""

from typing import Any

from torch import Tensor

from . import _layers, _tiny
from ._swap import CROSS_STEP, MATRIX_CROSS, PAIR_VECTORS, Peer, has_rank

_LAYERS = "torch_rechub.basic.layers"

peer = Peer(
    "torch-rechub 0.9.0",
    left={
        f"{_LAYERS}.BiLinearInteractionLayer": PAIR_VECTORS,
        f"{_LAYERS}.CrossLayer": CROSS_STEP,
        f"{_LAYERS}.CrossNetMix": MATRIX_CROSS,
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
