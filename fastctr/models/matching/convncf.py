from torch import Tensor, nn
from torch.nn import functional

from ...nn._layer import require_rates
from .._checks import require_sizes
from .._indices import WithIndices
from .._mlp import linear
from .._recipe import Recipe
from ._factorised_start import StartsFromFactorisation


class ConvNCF(StartsFromFactorisation, WithIndices):
    """2 x 2 convolutions of stride 2 take p q^T down to one cell, and a head scores that. Trained by BPR.

    Outer Product-based Neural Collaborative Filtering, 2018.

    Args:
        embed_dim: a power of two, from 2.
        channels: of every convolution.
        dropout: before the head.
    """

    recipe = Recipe(rate=0.001)
    _chunk_size = 1 << 9
    _rows: Tensor
    _columns: Tensor

    def __init__(
        self,
        num_users: int,
        num_items: int,
        *,
        embed_dim: int = 64,
        channels: int = 32,
        dropout: float = 0.0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        require_sizes(self, embed_dim=embed_dim, channels=channels)
        require_rates(self, dropout=dropout)
        if embed_dim < 2 or embed_dim & (embed_dim - 1):
            raise ValueError(f"ConvNCF: embed_dim must be a power of two, from 2, got {embed_dim}")
        super().__init__(num_users, num_items, "bpr", embed_dim, init_std, sparse)
        depth = int(embed_dim).bit_length() - 1
        self.convs = nn.ModuleList(_halving(channels if n else 1, channels) for n in range(depth))
        self.dropout = nn.Dropout(dropout)
        self.head = linear(channels, 1, bias=False)
        rows, columns = [0], [0]
        for _ in range(depth):
            rows = [2 * row + step for row in rows for step in (0, 0, 1, 1)]
            columns = [2 * column + step for column in columns for step in (0, 1, 0, 1)]
        self._register_indices(_rows=rows, _columns=columns)

    def _score(self, users: Tensor, items: Tensor) -> Tensor:
        # The cells lie in Z order with channels last. Each 2 x 2 window is then a run of memory at every
        # depth, and a convolution is one matrix product.
        p, q = self.user_embedding(users), self.item_embedding(items)
        maps = _taken(p, self._rows) * _taken(q, self._columns)
        for conv in self.convs:
            weight = conv.weight.permute(0, 2, 3, 1).flatten(1)  # type: ignore[operator]
            maps = functional.linear(maps.reshape(-1, weight.shape[1]), weight, conv.bias).relu_()  # type: ignore[arg-type]
        return self.head(self.dropout(maps))


def _taken(vectors: Tensor, index: Tensor) -> Tensor:
    return vectors.gather(2, index.expand(*vectors.shape[:2], -1))


def _halving(in_channels: int, out_channels: int) -> nn.Conv2d:
    """The products start near 1e-4: a random bias would drown them, and smaller weights fade them."""
    conv = nn.Conv2d(in_channels, out_channels, 2, stride=2)
    nn.init.kaiming_uniform_(conv.weight, nonlinearity="relu")
    nn.init.zeros_(conv.bias)  # type: ignore[arg-type]
    return conv
