"""The self-attention over fields of AutoInt and Fi-GNN."""

from torch import Tensor

from ..nn import FieldAttention
from ._mlp import linear


class SelfAttention(FieldAttention):
    """ReLU of `FieldAttention`, to which `residual` first adds x W_res."""

    def __init__(
        self, in_features: int, num_heads: int, head_dim: int, residual: bool, scale: float | None = None
    ) -> None:
        super().__init__(in_features, num_heads, head_dim, scale=scale)
        self.residual = linear(in_features, self.width, bias=False) if residual else None

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return y.relu() if self.residual is None else (y + self.residual(x)).relu_()
