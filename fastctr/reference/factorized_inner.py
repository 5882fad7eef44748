from torch import Tensor


def factorized_inner(x: Tensor, theta: Tensor) -> Tensor:
    """The squared norm of the sum over f of theta[h,f] x_f: [B,F,D], [H,F] -> [B,H]."""
    return (x.transpose(1, 2) @ theta.T).square().sum(1)
