from torch import Tensor


def outer_projection(x: Tensor, weight: Tensor) -> Tensor:
    """s^T W_h s, with s the sum of the fields: [B,F,D], [H,D,D] -> [B,H]."""
    s = x.sum(1)
    outer = s[:, :, None] * s[:, None, :]
    return outer.flatten(1) @ weight.flatten(1).t()
