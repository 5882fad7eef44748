import torch
from torch import Tensor, nn

from .. import ops
from ._layer import Device, parameter, require_positive, xavier_


class FactorizedInner(nn.Module):
    """The squared norm of the sum over f of theta[h,f] x_f: [B,num_fields,D] -> [B,out_features]."""

    def __init__(
        self, num_fields: int, out_features: int, device: Device = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        require_positive(self, num_fields=num_fields, out_features=out_features)
        self.num_fields, self.out_features = num_fields, out_features
        self.theta = parameter(out_features, num_fields, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        xavier_(self.theta)

    def forward(self, x: Tensor) -> Tensor:
        return ops.factorized_inner(x, self.theta)

    def extra_repr(self) -> str:
        return f"num_fields={self.num_fields}, out_features={self.out_features}"
