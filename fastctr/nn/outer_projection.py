import torch
from torch import Tensor, nn

from .. import ops
from ._layer import Device, parameter, require_positive, xavier_


class OuterProjection(nn.Module):
    """s^T W_h s, with s the sum of the fields: [B,F,D] -> [B,out_features]."""

    def __init__(
        self, embed_dim: int, out_features: int, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        require_positive(self, embed_dim=embed_dim, out_features=out_features)
        self.embed_dim, self.out_features = embed_dim, out_features
        self.weight = parameter(out_features, embed_dim, embed_dim, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        xavier_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return ops.outer_projection(x, self.weight)

    def extra_repr(self) -> str:
        return f"embed_dim={self.embed_dim}, out_features={self.out_features}"
