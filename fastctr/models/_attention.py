"""The self-attention over fields of AutoInt and Fi-GNN."""

from torch import Tensor, nn

from ._mlp import linear


class SelfAttention(nn.Module):
    """ReLU of the heads' softmax(Q K^T / sqrt(head_dim)) V, side by side, plus x W_res with `residual`.

    [B,F,in_features] -> [B,F,num_heads * head_dim]. `qkv.weight` holds Q, then K, then V, each head by head.
    """

    def __init__(self, in_features: int, num_heads: int, head_dim: int, residual: bool) -> None:
        super().__init__()
        self.num_heads, self.head_dim = int(num_heads), int(head_dim)
        self.out_features = self.num_heads * self.head_dim
        self.qkv = linear(in_features, 3 * self.out_features, bias=False)
        self.residual = linear(in_features, self.out_features, bias=False) if residual else None

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(x).reshape(-1, x.shape[1], 3, self.num_heads, self.head_dim)
        q, k, v = heads.permute(2, 0, 3, 1, 4).unbind()
        # Written out: torch's fused attention has no second order and no forward mode, and F is short.
        weights = (q @ k.transpose(2, 3) * self.head_dim**-0.5).softmax(3)
        y = (weights @ v).transpose(1, 2).flatten(2)
        return (y if self.residual is None else y + self.residual(x)).relu()

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, head_dim={self.head_dim}"
