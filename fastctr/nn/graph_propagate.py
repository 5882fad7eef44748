import torch
from torch import Tensor, nn

from .. import ops
from ._layer import Device, parameter, require_positive, xavier_


class GraphPropagate(nn.Module):
    """Fi-GNN's messages: h [B,num_fields,embed_dim] and adjacency [B,num_fields,num_fields] -> like h."""

    def __init__(
        self, num_fields: int, embed_dim: int, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        require_positive(self, num_fields=num_fields, embed_dim=embed_dim)
        self.num_fields, self.embed_dim = num_fields, embed_dim
        self.w_out = parameter(num_fields, embed_dim, embed_dim, device=device, dtype=dtype)
        self.w_in = parameter(num_fields, embed_dim, embed_dim, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.w_out, self.w_in):
            xavier_(weight, fans=(self.embed_dim, self.embed_dim))

    def forward(self, h: Tensor, adjacency: Tensor) -> Tensor:
        return ops.graph_propagate(h, adjacency, self.w_out, self.w_in)

    def extra_repr(self) -> str:
        return f"num_fields={self.num_fields}, embed_dim={self.embed_dim}"
