import torch
from torch import Tensor, nn

from .. import ops
from ._layer import Device, parameter, require_positive, xavier_

_RANKS = {"full": 2, "diagonal": 1, "scalar": 0}


class PairwiseBilinear(nn.Module):
    """x_i^T W_p x_j for each i < j: [B,num_fields,embed_dim] -> [B,P].

    `kernel` makes each W_p "full", "diagonal" or "scalar".
    """

    def __init__(
        self,
        num_fields: int,
        embed_dim: int,
        kernel: str = "full",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_positive(self, num_fields=num_fields, embed_dim=embed_dim)
        if not isinstance(kernel, str) or kernel not in _RANKS:
            raise ValueError(
                f'PairwiseBilinear: kernel must be "full", "diagonal" or "scalar", got {kernel!r}'
            )
        self.num_fields, self.embed_dim, self.kernel = num_fields, embed_dim, kernel
        self.out_features = num_fields * (num_fields - 1) // 2
        self.weight = parameter(self.out_features, *[embed_dim] * _RANKS[kernel], device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fan = self.embed_dim if self.kernel == "full" else 1  # of each pair's own map
        xavier_(self.weight, fans=(fan, fan))

    def forward(self, x: Tensor) -> Tensor:
        return ops.pairwise_bilinear(x, self.weight)

    def extra_repr(self) -> str:
        return f"num_fields={self.num_fields}, embed_dim={self.embed_dim}, kernel={self.kernel!r}"
