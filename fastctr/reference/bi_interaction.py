from torch import Tensor


def bi_interaction(x: Tensor) -> Tensor:
    """The sum over i < j of x_i * x_j: [B,F,D] -> [B,D]."""
    earlier = x[:, :-1].cumsum(1)
    return (earlier * x[:, 1:]).sum(1)
