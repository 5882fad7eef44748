from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...nn._layer import positive_sizes, xavier_
from .._checks import require_sizes
from .._embedding import FieldEmbedding
from .._field import Field, Fields, positions
from .._indices import WithIndices
from .._mlp import MLP, checked_sizes, linear
from .._recipe import Recipe
from ._model import CTRModel, with_dense


class FinalMLP(CTRModel):
    """FinalMLP (Mao et al., 2023): two streams o = MLP(g * [flat(E); dense]), each with a gate g of its own.

    With both cut into H equal parts, z = head(o_1) + second_head(o_2) + the sum over h of o_1h^T W_h o_2h.

    Args:
        hidden, second_hidden: the two MLPs. `num_heads`, which is H, must divide the last size of each.
        context, second_context: the fields that steer each gate, g = 2 sigmoid(Linear(MLP(c))). c is their
            embeddings, from a table of the gate's own. With no fields, one g is learned for all rows.
        gate_hidden: the sizes of a gate's MLP
    """

    recipe = Recipe(rate=7e-4, options={"dropout": 0.5, "batch_norm": False})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 10,
        hidden: Sequence[int] = (400, 400),
        second_hidden: Sequence[int] = (200,),
        num_heads: int = 1,
        context: Sequence[str | int] = (),
        second_context: Sequence[str | int] = (),
        gate_hidden: Sequence[int] = (64,),
        dropout: float = 0.2,
        batch_norm: bool = True,
        num_dense: int = 0,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, num_dense)
        hidden = positive_sizes(self, "hidden", hidden)
        second_hidden = positive_sizes(self, "second_hidden", second_hidden)
        gate_hidden = checked_sizes(gate_hidden, "gate_hidden")
        require_sizes(self, num_heads=num_heads)
        if hidden[-1] % num_heads or second_hidden[-1] % num_heads:
            raise self._error(
                f"num_heads must divide the last size of hidden and of second_hidden, {hidden[-1]} and "
                f"{second_hidden[-1]}, got {num_heads}"
            )
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        width = len(self.fields) * embed_dim + num_dense

        def gate(keys: Sequence[str | int], option: str) -> nn.Module:
            if chosen := positions(self.fields, keys, option):
                return _ContextGate(self.embedding, chosen, gate_hidden, width)
            return _ConstantGate(width)

        self.gate, self.second_gate = gate(context, "context"), gate(second_context, "second_context")
        self.mlp = MLP(width, hidden, dropout=dropout, batch_norm=batch_norm)
        self.second_mlp = MLP(width, second_hidden, dropout=dropout, batch_norm=batch_norm)
        self.head, self.second_head = linear(hidden[-1], 1), linear(second_hidden[-1], 1, bias=False)
        self.fusion = nn.Parameter(
            torch.empty(num_heads, hidden[-1] // num_heads, second_hidden[-1] // num_heads)
        )
        xavier_(self.fusion, fans=(self.fusion.numel(), 1))  # as a head over all the products

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        x = with_dense(self.embedding(ids, values), dense)
        first = self.mlp(self.gate(ids, values) * x)
        second = self.second_mlp(self.second_gate(ids, values) * x)
        mapped = (first.reshape(-1, *self.fusion.shape[:2]).transpose(0, 1) @ self.fusion).transpose(0, 1)
        return (self.head(first) + self.second_head(second)).squeeze(1) + (mapped.flatten(1) * second).sum(1)

    def _vector_tables(self) -> list[Tensor]:
        """The gates' tables take no start from elsewhere."""
        return [self.embedding.weight.unsqueeze(1)]


class _ConstantGate(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, ids: Tensor, values: Tensor | None) -> Tensor:
        return 2 * self.bias.sigmoid()


class _ContextGate(WithIndices):
    """Its table is like the model's `main` one, but has only the `chosen` fields."""

    columns: Tensor

    def __init__(self, main: FieldEmbedding, chosen: list[int], hidden: Sequence[int], width: int) -> None:
        super().__init__()
        owners = [n for n, field in enumerate(main.fields) for _ in range(field.slots)]
        self._register_indices(columns=[c for n in chosen for c, owner in enumerate(owners) if owner == n])
        fields = [Field(field.name, field.size, field.slots) for field in (main.fields[n] for n in chosen)]
        self.table = FieldEmbedding(fields, main.embed_dim, init_std=main.init_std, sparse=main.sparse)
        self.mlp = MLP(len(fields) * main.embed_dim, hidden)
        self.output = linear(self.mlp.out_features, width)

    def forward(self, ids: Tensor, values: Tensor | None) -> Tensor:
        values = None if values is None else values.index_select(1, self.columns)
        c = self.table(ids.index_select(1, self.columns), values).flatten(1)
        return 2 * self.output(self.mlp(c)).sigmoid()
