import torch
from torch import Tensor


def graph_propagate(h: Tensor, adjacency: Tensor, w_out: Tensor, w_in: Tensor) -> Tensor:
    """W_in[i] times the sum over j of A[i,j] W_out[j] h_j: [B,F,D], [B,F,F], [F,D,D] twice -> [B,F,D]."""
    sent = torch.einsum("jmn,bjn->bjm", w_out, h)
    return torch.einsum("imn,bin->bim", w_in, adjacency @ sent).contiguous()
