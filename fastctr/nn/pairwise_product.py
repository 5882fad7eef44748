import torch
from torch import Tensor, nn

from .. import ops
from ._layer import Device, parameter, require_positive, xavier_


class PairwiseProduct(nn.Module):
    """(x_i W) * x_j for each i < j: [B,num_fields,embed_dim] -> [B,P,embed_dim].

    `kernel` gives a W to each "pair" or to each first "field", or makes it "shared" or the "identity".
    """

    weight: nn.Parameter | None

    def __init__(
        self,
        num_fields: int,
        embed_dim: int,
        kernel: str = "pair",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_positive(self, num_fields=num_fields, embed_dim=embed_dim)
        if kernel not in ("pair", "field", "shared", "identity"):
            raise ValueError(
                f'PairwiseProduct: kernel must be "pair", "field", "shared" or "identity", got {kernel!r}'
            )
        self.num_fields, self.embed_dim, self.kernel = num_fields, embed_dim, kernel
        self.num_pairs = num_fields * (num_fields - 1) // 2
        if kernel == "identity":
            self.register_parameter("weight", None)
        else:
            matrices = {"pair": [self.num_pairs], "field": [num_fields - 1], "shared": []}[kernel]
            self.weight = parameter(*matrices, embed_dim, embed_dim, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            xavier_(self.weight, fans=(self.embed_dim, self.embed_dim))

    def forward(self, x: Tensor) -> Tensor:
        return ops.pairwise_product(x, self.weight)

    def extra_repr(self) -> str:
        return f"num_fields={self.num_fields}, embed_dim={self.embed_dim}, kernel={self.kernel!r}"
