import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...nn._layer import positive_sizes, require_rates
from .._checks import require_choice
from .._embedding import FieldEmbedding
from .._field import Fields
from .._mlp import MLP, Dropout, linear
from .._recipe import Recipe
from ._model import CTRModel, with_dense


class MaskNet(CTRModel):
    """MaskNet (Wang et al., 2021): z = head(MLP(what the blocks give)), from h_0 = [flat(LN(E)); dense].

    A block is h -> dropout(ReLU(LN(W (m * h)))). Its mask is m = W2 ReLU(W1 x_0 + b1) + b2, always from
    x_0 = [flat(E); dense].

    Args:
        blocks: the width of each block's result
        structure: "parallel" blocks all take h_0, and their results are joined. "serial" ones form a chain.
        mask_ratio: W1 has this many times as many rows as W2
        embed_norm: whether E passes through that layer norm, which has weights for each field
    """

    recipe = Recipe(rate=7e-4, options={"embed_norm": False, "hidden": (400, 400), "dropout": 0.3})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 10,
        blocks: Sequence[int] = (64, 64, 64),
        structure: str = "parallel",
        mask_ratio: float = 2.0,
        embed_norm: bool = True,
        hidden: Sequence[int] = (400, 400, 400),
        dropout: float = 0.0,
        batch_norm: bool = False,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense)
        blocks = positive_sizes(self, "blocks", blocks)
        require_choice(self, "structure", structure, ("parallel", "serial"))
        require_rates(self, dropout=dropout)
        if not isinstance(mask_ratio, float | Real) or not 0 < mask_ratio < math.inf:
            raise self._error(f"mask_ratio must be a positive number, got {mask_ratio!r}")
        self.structure = structure
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.norm = _FieldNorm(len(self.fields), embed_dim) if embed_norm else None
        width = len(self.fields) * embed_dim + num_dense
        inputs = (width, *blocks[:-1]) if structure == "serial" else [width] * len(blocks)
        self.blocks = nn.ModuleList(
            _MaskBlock(width, before, size, mask_ratio, dropout)
            for before, size in zip(inputs, blocks, strict=True)
        )
        joined = blocks[-1] if structure == "serial" else sum(blocks)
        self.mlp = MLP(joined, hidden, dropout=dropout, batch_norm=batch_norm)
        self.head = linear(self.mlp.out_features, 1)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        e = self.embedding(ids, values)
        x = with_dense(e, dense)
        h = x if self.norm is None else with_dense(self.norm(e), dense)
        if self.structure == "serial":
            for block in self.blocks:
                h = block(h, x)
        else:
            h = torch.cat([block(h, x) for block in self.blocks], dim=1)
        return self.head(self.mlp(h)).squeeze(1)


class _FieldNorm(nn.Module):
    """A layer norm for each field, all in one call: [B,F,D] -> [B,F,D]."""

    def __init__(self, num_fields: int, embed_dim: int) -> None:
        super().__init__()
        self.embed_dim = int(embed_dim)
        self.weight = nn.Parameter(torch.ones(num_fields, embed_dim))
        self.bias = nn.Parameter(torch.zeros(num_fields, embed_dim))

    def forward(self, e: Tensor) -> Tensor:
        return torch.addcmul(self.bias, functional.layer_norm(e, (self.embed_dim,)), self.weight)


class _MaskBlock(nn.Module):
    def __init__(self, width: int, in_features: int, out_features: int, ratio: float, dropout: float) -> None:
        super().__init__()
        self.mask_mlp = MLP(width, [max(int(ratio * in_features), 1)])
        self.mask = linear(self.mask_mlp.out_features, in_features)
        self.linear = linear(in_features, out_features, bias=False)
        self.norm = nn.LayerNorm(out_features)
        self.dropout = Dropout(dropout)

    def forward(self, h: Tensor, x: Tensor) -> Tensor:
        return self.dropout(self.norm(self.linear(self.mask(self.mask_mlp(x)) * h)).relu())
