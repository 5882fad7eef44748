from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._embedding import FieldEmbedding
from .._field import Fields
from .._mlp import MLP, linear
from .._recipe import Recipe
from ._criterion import Criterion
from ._model import CTRModel, with_dense


class ESMM(CTRModel):
    """Entire space multi-task model (Ma et al., 2018): the logits of a click and of a conversion, [B,2].

    Two MLPs on [flat(E); dense] give the logits c, of a click, and v, of a conversion given a click. The
    second result is the logit of sigmoid(c) sigmoid(v), so both are judged on all impressions.
    """

    recipe = Recipe(rate=7e-4, options={"dropout": 0.3})
    num_labels = 2
    nested_labels = True

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 18,
        hidden: Sequence[int] = (200, 80),
        dropout: float = 0.0,
        batch_norm: bool = False,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense)
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        width = len(self.fields) * embed_dim + num_dense
        towers = [MLP(width, hidden, dropout=dropout, batch_norm=batch_norm) for _ in range(2)]
        self.towers = nn.ModuleList(towers)
        self.heads = nn.ModuleList(linear(tower.out_features, 1) for tower in towers)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        x = with_dense(self.embedding(ids, values), dense)
        c, v = (head(tower(x)) for head, tower in zip(self.heads, self.towers, strict=True))
        # The odds against both are exp(-c) + exp(-v) + exp(-c - v), in which nothing cancels.
        both = -torch.cat([-c, -v, -c - v], dim=1).logsumexp(1, keepdim=True)
        return torch.cat([c, both], dim=1)

    def loss_with(
        self, criterion: Criterion, ids: Tensor, values: Tensor | None = None, dense: Tensor | None = None
    ) -> Tensor:
        """In eager mode on the CPU, where that costs no wait, it checks the labels."""
        loss, labels = criterion(self(ids, values, dense)), criterion.targets.reshape(-1, 2)
        if labels.is_cpu and not torch.compiler.is_compiling() and (labels[:, 1] > labels[:, 0]).any():
            raise self._error("a row has a conversion without a click. The labels are [click, conversion]")
        return loss
