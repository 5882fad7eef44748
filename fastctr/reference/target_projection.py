import torch
from torch import Tensor
from torch.nn import functional


def target_projection(query: Tensor, keys: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Linear([q; k; q - k; q * k]) for each key: [B,E], [B,T,E], [H,4E] and [H] -> [B,T,H]."""
    q = query.unsqueeze(1).expand_as(keys)
    return functional.linear(torch.cat([q, keys, q - keys, q * keys], 2), weight, bias)
