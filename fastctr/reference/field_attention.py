from torch import Tensor


def field_attention(qkv: Tensor, scale: float | None = None) -> Tensor:
    """softmax(q k^T / sqrt(D)) v for each head, or with `scale` as the factor: [B,F,3,H,D] -> [B,F,H*D]."""
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    scores = q @ k.transpose(2, 3)
    scores = scores / qkv.shape[4] ** 0.5 if scale is None else scores * scale
    return (scores.softmax(3) @ v).transpose(1, 2).flatten(2).contiguous()
