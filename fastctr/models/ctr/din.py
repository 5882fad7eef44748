from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...nn import TargetAttention
from ...nn._layer import positive_sizes
from .._embedding import SequenceEmbedding
from .._field import Fields
from .._mlp import MLP, linear
from .._recipe import Recipe
from ._model import CTRModel, with_dense


class DIN(CTRModel):
    """Deep interest network (Zhou et al., 2018): z = head(MLP([flat(E); u; dense])).

    E holds the fields that are no sequences. Each sequence gives a vector of u: the sum of its embeddings,
    weighted by their attention to its candidate.

    Args:
        attention_hidden, attention_activation, attention_softmax: as in `fastctr.nn.TargetAttention`
    """

    recipe = Recipe(table_rate=0.05, options={"attention_softmax": True})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 16,
        attention_hidden: Sequence[int] = (36,),
        attention_activation: str = "dice",
        attention_softmax: bool = False,
        hidden: Sequence[int] = (200, 80),
        dropout: float = 0.0,
        batch_norm: bool = False,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense)
        sizes = positive_sizes(self, "attention_hidden", attention_hidden)
        self.embedding = SequenceEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.attention = nn.ModuleList(
            TargetAttention(embed_dim, sizes, attention_activation, attention_softmax)
            for field in self.fields
            if field.sequence_of is not None
        )
        self.mlp = MLP(
            len(self.fields) * embed_dim + num_dense, hidden, dropout=dropout, batch_norm=batch_norm
        )
        self.head = linear(self.mlp.out_features, 1)
        if not self.attention:
            raise self._error(
                'fields must include a sequence. In a config, set [features] sequence = {history = "item"}, '
                'and in Python, give a Field sequence_of="item"'
            )

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        e, histories = self.embedding(ids, values)
        interests = [attend(*history) for attend, history in zip(self.attention, histories, strict=True)]
        x = with_dense(torch.cat([e.flatten(1), *interests], dim=1), dense)
        return self.head(self.mlp(x)).squeeze(1)
