from itertools import combinations
from typing import NamedTuple

from torch import Tensor, nn

from ... import ops
from ...nn import PairwiseAttention
from ...nn._layer import require_rates
from .._embedding import FieldEmbedding, LinearTerm
from .._field import Fields
from .._mlp import linear
from .._recipe import Recipe
from ._model import CTRModel


class _PairAttention(NamedTuple):
    pairs: list[tuple[str, str]]
    weights: Tensor
    contributions: Tensor


class AFM(CTRModel):
    """Attentional FM (Xiao et al., 2017): z = linear + p . dropout(sum of a_ij (e_i * e_j)).

    a is the softmax over the pairs i < j of h . ReLU(W (e_i * e_j) + b).

    Args:
        attention_dim: the size of h
        attention_dropout: a further dropout, on a
    """

    recipe = Recipe(table_rate=0.05, rate=0.01, options={"dropout": 0.0})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 16,
        attention_dim: int = 16,
        attention_dropout: float = 0.0,
        dropout: float = 0.5,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, min_fields=2)
        require_rates(self, attention_dropout=attention_dropout, dropout=dropout)
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.linear = LinearTerm(self.fields, sparse=sparse)
        self.attention = PairwiseAttention(embed_dim, attention_dim, attention_dropout)
        self.dropout = nn.Dropout(dropout)
        self.head = linear(embed_dim, 1, bias=False)
        nn.init.ones_(self.head.weight)

    def explain(self, ids: Tensor, values: Tensor | None = None) -> _PairAttention:
        """What each pair of fields adds to the logit, without dropout.

        Returns:
            pairs: the two names of each of the P pairs
            weights: a, [B,P]
            contributions: a_ij p . (e_i * e_j), [B,P]. They sum to the logit less the linear term.
        """
        e = self.embedding(self._checked_ids(ids, values), values)
        pairs = list(combinations([field.name for field in self.fields], 2))
        _, weights = self.attention(e, return_weights=True)
        products = ops.pairwise_bilinear(e, self.head.weight.expand(len(pairs), -1))
        return _PairAttention(pairs, weights, weights * products)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        pooled = self.attention(self.embedding(ids, values))
        return self.linear(ids, values) + self.head(self.dropout(pooled)).squeeze(1)
