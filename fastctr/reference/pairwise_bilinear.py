import torch
from torch import Tensor

from ._pairs import pair_indices


def pairwise_bilinear(x: Tensor, weight: Tensor) -> Tensor:
    """x_i^T W_p x_j for each i < j: [B,F,D] and [P,D,D], [P,D] or [P] -> [B,P]."""
    i, j = pair_indices(x.shape[1], x.device)
    if weight.dim() == 3:
        left = torch.einsum("bpm,pmn->bpn", x[:, i], weight)
    else:
        left = x[:, i] * (weight if weight.dim() == 2 else weight[:, None])
    return (left * x[:, j]).sum(2).contiguous()
