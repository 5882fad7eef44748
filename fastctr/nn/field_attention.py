import torch
from torch import Tensor, nn

from .. import ops
from ._layer import Device, require_positive, xavier_


class FieldAttention(nn.Module):
    """Multi-head self-attention over the fields: [B,F,embed_dim] -> [B,F,num_heads * head_dim].

    `qkv` is a linear layer whose outputs are the queries, then the keys, then the values, each head by head.
    `scale` multiplies q k^T in place of 1 / sqrt(head_dim).
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        head_dim: int,
        bias: bool = False,
        scale: float | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_positive(self, embed_dim=embed_dim, num_heads=num_heads, head_dim=head_dim)
        self.num_heads, self.head_dim, self.scale = int(num_heads), int(head_dim), scale
        self.width = self.num_heads * self.head_dim
        self.qkv = nn.Linear(embed_dim, 3 * self.width, bias, device=device, dtype=dtype)
        self._start_as_xavier()

    def reset_parameters(self) -> None:
        self.qkv.reset_parameters()  # so that a seed gives what it gives a new layer
        self._start_as_xavier()

    def _start_as_xavier(self) -> None:
        xavier_(self.qkv.weight)
        if self.qkv.bias is not None:
            nn.init.zeros_(self.qkv.bias)

    def forward(self, x: Tensor) -> Tensor:
        return ops.field_attention(self.qkv(x).unflatten(-1, (3, self.num_heads, self.head_dim)), self.scale)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, head_dim={self.head_dim}, scale={self.scale}"
