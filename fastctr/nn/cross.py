import torch
from torch import Tensor, nn

from .. import ops
from ._layer import Device, parameter, require_positive, xavier_


class Cross(nn.Module):
    """DCN's cross network: [B,in_features] -> [B,in_features]."""

    def __init__(
        self, in_features: int, num_layers: int, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        require_positive(self, in_features=in_features, num_layers=num_layers)
        self.in_features, self.num_layers = in_features, num_layers
        self.weights = parameter(num_layers, in_features, device=device, dtype=dtype)
        self.biases = parameter(num_layers, in_features, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        xavier_(self.weights, fans=(self.in_features, 1))
        nn.init.zeros_(self.biases)

    def forward(self, x: Tensor) -> Tensor:
        return ops.cross(x, self.weights, self.biases)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, num_layers={self.num_layers}"
