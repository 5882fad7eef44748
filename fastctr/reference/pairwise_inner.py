from torch import Tensor

from ._pairs import pair_indices


def pairwise_inner(x: Tensor, diagonal: bool = False) -> Tensor:
    """<x_i, x_j> for each i < j, or each i <= j with `diagonal`: [B,F,D] -> [B,P]."""
    i, j = pair_indices(x.shape[1], x.device, diagonal)
    return (x @ x.transpose(1, 2))[:, i, j]
