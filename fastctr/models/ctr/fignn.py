from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...nn import GraphPropagate
from ...ops._step.eager import on_kernels
from ...ops._step.gru_cell import gru_cell
from .._attention import SelfAttention
from .._checks import require_sizes
from .._embedding import FieldEmbedding
from .._field import Fields
from .._mlp import linear
from .._recipe import Recipe
from ._model import CTRModel


class _GraphAttention(NamedTuple):
    graph: Tensor
    weights: Tensor


class FiGNN(CTRModel):
    """Fi-GNN (Li et al., 2019): the fields are the nodes of a graph whose edges are weighted by attention.

    From h^1 = self-attention(E), A[i,:] is the softmax over j != i of LeakyReLU(w . [h^1_i; h^1_j]).
    A step is m_i = W_in[i] sum of A[i,j] W_out[j] h_j + b, then h_i <- GRU(m_i, h_i) + h^1_i.
    On the last states, z = the sum of sigmoid(gate(h_i)) head(h_i).

    Args:
        self_attention: if False, h^1 = E. The states are then `embed_dim` wide, not `num_heads * head_dim`.
        gru: if False, h_i + m_i stands for GRU(m_i, h_i)
        share_steps: whether all steps have the same W_in, W_out and b
    """

    recipe = Recipe(table_rate=0.03, options={"head_dim": 8, "init_std": 0.1})

    def __init__(
        self,
        fields: Fields,
        *,
        embed_dim: int = 16,
        self_attention: bool = True,
        num_heads: int = 2,
        head_dim: int = 32,
        steps: int = 2,
        gru: bool = True,
        share_steps: bool = True,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(fields, min_fields=2)
        require_sizes(self, num_heads=num_heads, head_dim=head_dim, steps=steps)
        self.steps = int(steps)
        width = num_heads * head_dim if self_attention else embed_dim
        self.embedding = FieldEmbedding(self.fields, embed_dim, init_std=init_std, sparse=sparse)
        self.attention = (
            SelfAttention(embed_dim, num_heads, head_dim, residual=False) if self_attention else nn.Identity()
        )
        self.edge = linear(width, 2, bias=False)  # the two halves of w
        self.messages = nn.ModuleList(
            _Messages(len(self.fields), width) for _ in range(1 if share_steps else steps)
        )
        self.gru = _GRUCell(width, width) if gru else None
        if self.gru is not None:
            nn.init.zeros_(self.gru.bias_ih)
            nn.init.zeros_(self.gru.bias_hh)
        self.gate = linear(width, 1)
        self.head = linear(width, 1)

    def explain(self, ids: Tensor, values: Tensor | None = None) -> _GraphAttention:
        """The attention of each sample, with the fields in the order of `fields`.

        Returns:
            graph: A, [B,F,F]. Row i is what field i takes from each other field, and sums to 1.
            weights: each field's weight in the logit, from 0 to 1, [B,F]
        """
        h, graph = self._states(self._checked_ids(ids, values), values)
        return _GraphAttention(graph, self.gate(h).sigmoid().squeeze(2))

    def logits(self, ids: Tensor, values: Tensor | None, dense: Tensor | None) -> Tensor:
        h, _ = self._states(ids, values)
        return (self.gate(h).sigmoid() * self.head(h)).sum((1, 2))

    def _states(self, ids: Tensor, values: Tensor | None) -> tuple[Tensor, Tensor]:
        h = first = self.attention(self.embedding(ids, values))
        graph = self._graph(first)
        for step in range(self.steps):
            m = self.messages[step % len(self.messages)](h, graph)
            if self.gru is None:
                h = h + m + first
            else:
                h = self.gru(m.flatten(0, 1), h.flatten(0, 1)).view_as(h) + first
        return h, graph

    def _graph(self, h: Tensor) -> Tensor:
        """w . [h_i; h_j] is a term in i plus a term in j, so no pair of states is ever formed."""
        own, other = self.edge(h).unbind(2)
        scores = functional.leaky_relu(own.unsqueeze(2) + other.unsqueeze(1), 0.01)
        nodes = torch.arange(len(self.fields), device=h.device)
        return scores.masked_fill(nodes.unsqueeze(1) == nodes, -torch.inf).softmax(2)


class _Messages(GraphPropagate):
    def __init__(self, num_fields: int, width: int) -> None:
        super().__init__(num_fields, width)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, h: Tensor, adjacency: Tensor) -> Tensor:
        return super().forward(h, adjacency) + self.bias


class _GRUCell(nn.GRUCell):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        parameters = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        if hx is not None and on_kernels(input, hx, *parameters) and not torch.is_autocast_enabled("cpu"):
            return gru_cell(input, hx, *parameters)
        return super().forward(input, hx)
