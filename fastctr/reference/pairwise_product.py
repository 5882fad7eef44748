import torch
from torch import Tensor

from ._pairs import pair_indices


def pairwise_product(x: Tensor, weight: Tensor | None = None) -> Tensor:
    """(x_i W) * x_j for each i < j: [B,F,D] and [P,D,D], [F-1,D,D], [D,D] or none -> [B,P,D]."""
    i, j = pair_indices(x.shape[1], x.device)
    if weight is None:
        left = x[:, i]
    elif weight.dim() == 2:
        left = (x @ weight)[:, i]
    elif weight.shape[0] == x.shape[1] - 1:
        left = torch.einsum("bfm,fmn->bfn", x[:, :-1], weight)[:, i]
    else:
        left = torch.einsum("bpm,pmn->bpn", x[:, i], weight)
    return (left * x[:, j]).contiguous()
