from torch import Tensor
from torch.nn import functional


def gru_cell(
    x: Tensor, h: Tensor, weight_x: Tensor, weight_h: Tensor, bias_x: Tensor, bias_h: Tensor
) -> Tensor:
    """The next state, as `torch.nn.GRUCell` gives it."""
    x_r, x_z, x_n = functional.linear(x, weight_x, bias_x).chunk(3, dim=1)
    h_r, h_z, h_n = functional.linear(h, weight_h, bias_h).chunk(3, dim=1)
    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    n = (x_n + r * h_n).tanh()
    return n + z * (h - n)
