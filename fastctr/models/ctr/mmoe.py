from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._checks import require_sizes
from .._embedding import FieldEmbedding
from .._field import Fields
from .._mlp import MLP, checked_sizes, linear
from .._recipe import Recipe
from ._model import CTRModel, with_dense


class MMoE(CTRModel):
    """Multi-gate mixture of experts (Ma et al., 2018), which gives a logit for each label, [B,num_labels].

    z_t = head_t(tower_t(sum_e g_te expert_e(x))), where x = [flat(E); dense] and g_t = softmax(G_t x).

    Args:
        hidden: the sizes of each expert's MLP
        tower_hidden: those of each label's
    """

    recipe = Recipe(rate=7e-4, options={"dropout": 0.3})

    def __init__(
        self,
        fields: Fields,
        *,
        num_labels: int = 2,
        embed_dim: int = 10,
        num_experts: int = 4,
        hidden: Sequence[int] = (256, 128),
        tower_hidden: Sequence[int] = (64,),
        dropout: float = 0.0,
        batch_norm: bool = False,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense)
        require_sizes(self, num_labels=num_labels, num_experts=num_experts)
        tower_hidden = checked_sizes(tower_hidden, "tower_hidden")
        self.num_labels, self.num_experts = int(num_labels), int(num_experts)
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        width = len(self.fields) * embed_dim + num_dense
        experts = [MLP(width, hidden, dropout=dropout, batch_norm=batch_norm) for _ in range(num_experts)]
        if not hidden:
            raise self._error("hidden must have at least one size")
        towers = [
            MLP(hidden[-1], tower_hidden, dropout=dropout, batch_norm=batch_norm) for _ in range(num_labels)
        ]
        self.experts, self.towers = nn.ModuleList(experts), nn.ModuleList(towers)
        self.gates = linear(width, self.num_labels * self.num_experts, bias=False)
        self.heads = nn.ModuleList(linear(tower.out_features, 1) for tower in towers)

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        x = with_dense(self.embedding(ids, values), dense)
        gates = self.gates(x).reshape(-1, self.num_labels, self.num_experts).softmax(2)
        mixed = gates @ torch.stack([expert(x) for expert in self.experts], dim=1)
        parts = zip(self.heads, self.towers, mixed.unbind(1), strict=True)
        return torch.cat([head(tower(own)) for head, tower, own in parts], dim=1)
