from torch import Tensor


def cross(x: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """L times y <- x (y . w_l) + b_l + y, from y = x: [B,N], [L,N], [L,N] -> [B,N]."""
    y = x
    for w, b in zip(weights, biases, strict=True):
        y = x * (y @ w[:, None]) + b + y
    return y.contiguous()
