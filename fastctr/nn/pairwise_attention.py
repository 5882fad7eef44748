import torch
from torch import Tensor, nn

from .. import ops
from ._layer import Device, parameter, require_positive, require_rates, xavier_


class PairwiseAttention(nn.Module):
    """AFM's attention pooling over the pairs of fields: [B,F,embed_dim] -> [B,embed_dim].

    In training, `dropout` acts on the attention weights.
    """

    def __init__(
        self,
        embed_dim: int,
        attention_dim: int,
        dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_positive(self, embed_dim=embed_dim, attention_dim=attention_dim)
        require_rates(self, dropout=dropout)
        self.embed_dim, self.attention_dim, self.dropout = embed_dim, attention_dim, dropout
        self.weight = parameter(attention_dim, embed_dim, device=device, dtype=dtype)
        self.bias = parameter(attention_dim, device=device, dtype=dtype)
        self.projection = parameter(attention_dim, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        xavier_(self.weight)
        nn.init.zeros_(self.bias)
        xavier_(self.projection)

    def forward(self, x: Tensor, return_weights: bool = False) -> Tensor | tuple[Tensor, Tensor]:
        """With `return_weights`, also the attention weights before dropout, [B,P]."""
        scale = None
        wrong_rank = isinstance(x, Tensor) and x.dim() != 3  # for the op to report; an fx proxy has no rank
        if self.training and self.dropout and not wrong_rank:
            batch, fields, _ = x.shape
            scale = nn.functional.dropout(
                x.new_ones(batch, fields * (fields - 1) // 2), self.dropout, inplace=True
            )
        return ops.pairwise_attention(x, self.weight, self.bias, self.projection, scale, return_weights)

    def extra_repr(self) -> str:
        return f"embed_dim={self.embed_dim}, attention_dim={self.attention_dim}, dropout={self.dropout}"
