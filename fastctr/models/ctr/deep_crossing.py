from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._embedding import FieldEmbedding
from .._field import Fields
from .._mlp import MLP, checked_sizes, linear
from .._recipe import Recipe
from ._model import CTRModel, with_dense


class DeepCrossing(CTRModel):
    """Deep Crossing (Shan et al., 2016): z = head(residual units([ReLU(flat(E) + bias); dense])).

    Args:
        embed_relu: whether the embeddings pass through that bias and ReLU
        hidden: the inner width of each unit x <- ReLU(x + W2 ReLU(W1 x + b1) + b2)
    """

    recipe = Recipe(rate=7e-4, options={"embed_dim": 10, "hidden": (256, 128, 64), "dropout": 0.3})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 256,
        embed_relu: bool = True,
        hidden: Sequence[int] = (512, 512, 256, 128, 64),
        dropout: float = 0.0,
        batch_norm: bool = False,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense)
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.embed_bias = nn.Parameter(torch.zeros(len(self.fields), embed_dim)) if embed_relu else None
        width = len(self.fields) * embed_dim + num_dense
        self.units = nn.Sequential(
            *(_Unit(width, size, dropout, batch_norm) for size in checked_sizes(hidden))
        )
        self.head = linear(width, 1)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        e = self.embedding(ids, values)
        if self.embed_bias is not None:
            e = (e + self.embed_bias).relu()
        return self.head(self.units(with_dense(e, dense))).squeeze(1)


class _Unit(nn.Module):
    def __init__(self, width: int, size: int, dropout: float, batch_norm: bool) -> None:
        super().__init__()
        self.mlp = MLP(width, [size], dropout=dropout, batch_norm=batch_norm)
        self.output = linear(size, width)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.output(self.mlp(x))).relu()
