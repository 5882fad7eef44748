from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._checks import require_choice, require_ids, require_sizes
from .._mlp import MLP, linear
from .._recipe import Recipe
from ._base import MatchingModel
from ._losses import OBJECTIVES
from ._sampling import PADDING
from ._tables import IdEmbedding, concatenated


class _Neighbourhood(nn.Module):
    """One side's lists, embedded, convolved and pooled: nodes [B,N] -> [B,N,out_features]."""

    lists: Tensor

    def __init__(
        self,
        lists: Tensor,
        partners: int,
        embed_dim: int,
        channels: int,
        kernel: int,
        pool: int,
        init_std: float,
        sparse: bool,
    ) -> None:
        super().__init__()
        self.pool_size = int(pool)
        self.out_features = int(channels * ((lists.shape[1] - kernel + 1) // pool))
        self.embedding = IdEmbedding(partners, embed_dim, init_std, sparse)
        self.conv = nn.Conv1d(embed_dim, channels, kernel)
        nn.init.xavier_uniform_(self.conv.weight)
        nn.init.zeros_(self.conv.bias)  # type: ignore[arg-type]
        self.register_buffer("lists", lists.to(self.conv.weight.device, torch.int64, copy=True))

    def forward(self, nodes: Tensor, hidden: Tensor | None) -> Tensor:
        lists = functional.embedding(nodes, self.lists)
        if hidden is not None:
            # Another neighbour takes the hidden one's place. A gap would give the label away just as well.
            found = lists == hidden[:, :, None]
            others = torch.where(found, PADDING, lists)
            first = (others != PADDING).int().argmax(2, keepdim=True)
            lists = torch.where(found, others.gather(2, first), others)
        ids = lists.flatten(0, 1)
        maps = self.conv(self.embedding(ids.clamp(min=0), ids != PADDING).transpose(1, 2))
        pooled = functional.max_pool1d(maps, self.pool_size).relu()
        return pooled.reshape(*lists.shape[:2], self.out_features)


class NNCF(MatchingModel):
    """head(MLP([p * q; g_u; g_i])), where g is a convolution over a list of neighbours.

    A Neural Collaborative Filtering Model with Interaction-based Neighborhood, 2017.

    Args:
        neighbours: [num_users,L] item ids and [num_items,L] user ids, as from `Interactions.neighbours`.
            -1 is padding, and embeds as zeros. The lists are saved in the `state_dict`.
        neighbour_dim: the size of a neighbour's embedding.
        channels, kernel_size, pool_size: of the convolution along a list, and of the max-pool after it.
        hide_target: in training mode, keep the scored item out of its user's list and the user out of the
            item's, where they would give the label away.
        objective: "bce" or "bpr". BPR cannot see a bias, so with it the head has none.
    """

    recipe = Recipe(rate=0.001)
    _takes_neighbours = True
    _chunk_size = 1 << 13

    def __init__(
        self,
        num_users: int,
        num_items: int,
        neighbours: tuple[Tensor, Tensor],
        *,
        embed_dim: int = 64,
        neighbour_dim: int = 32,
        channels: int = 128,
        kernel_size: int = 5,
        pool_size: int = 5,
        hidden: Sequence[int] = (128, 64, 32, 16),
        hide_target: bool = True,
        objective: str = "bce",
        dropout: float = 0.5,
        batch_norm: bool = False,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        require_sizes(self, neighbour_dim=neighbour_dim, channels=channels)
        require_sizes(self, kernel_size=kernel_size, pool_size=pool_size)
        require_choice(self, "objective", objective, list(OBJECTIVES))
        super().__init__(num_users, num_items, objective, embed_dim, init_std, sparse)
        if not isinstance(neighbours, tuple | list) or len(neighbours) != 2:
            raise TypeError("NNCF: neighbours must be two tensors, the users' lists and the items'")
        self._check_lists("neighbours[0]", neighbours[0], num_users, num_items, kernel_size + pool_size - 1)
        self._check_lists("neighbours[1]", neighbours[1], num_items, num_users, kernel_size + pool_size - 1)
        self.hide_target = hide_target
        options = (neighbour_dim, channels, kernel_size, pool_size, init_std, sparse)
        self.user_neighbours = _Neighbourhood(neighbours[0], num_items, *options)
        self.item_neighbours = _Neighbourhood(neighbours[1], num_users, *options)
        width = embed_dim + self.user_neighbours.out_features + self.item_neighbours.out_features
        self.mlp = MLP(width, hidden, dropout=dropout, batch_norm=batch_norm)
        self.head = linear(self.mlp.out_features, 1, bias=objective == "bce")

    def _check_lists(self, name: str, lists: Tensor, nodes: int, partners: int, shortest: int) -> None:
        require_ids(self, name, lists, "BL", batch=nodes)
        if lists.shape[1] < shortest:
            raise ValueError(
                f"NNCF: {name} needs lists of kernel_size + pool_size - 1 = {shortest} or more, "
                f"got {lists.shape[1]}"
            )
        if (bad := (lists < PADDING) | (lists >= partners)).any():
            raise IndexError(f"NNCF: {name} must be from -1 to {partners - 1}, got {int(lists[bad][0])}")

    def _score(self, users: Tensor, items: Tensor) -> Tensor:
        hide = self.training and self.hide_target
        g_u = self.user_neighbours(users, items if hide else None)
        g_i = self.item_neighbours(items, users if hide else None)
        product = self.user_embedding(users) * self.item_embedding(items)
        return self.head(self.mlp(concatenated(product, g_u, g_i)))
