from torch import Tensor

from .. import ops
from ._layer import Stateless


class BiInteraction(Stateless):
    """The sum over i < j of x_i * x_j: [B,F,D] -> [B,D]."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.bi_interaction(x)
