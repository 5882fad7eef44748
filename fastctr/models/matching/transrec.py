import torch
from torch import Tensor, nn
from torch.nn import functional

from .._checks import require_choice
from .._field import Field
from .._offsets import FieldOffsets
from ._base import MatchingModel
from ._interactions import Interactions
from ._losses import bpr
from ._tables import IdEmbedding, into_unit_ball_, moved_into_unit_ball_


class TransRec(MatchingModel):
    """beta_j - dist(g_i + t + t_u, g_j) for item j after item i. Translation-based Recommendation, 2017.

    Every method also takes `previous`, [B], the items i. A cold user has t_u = 0: pass `users=None`, or an id
    that was never trained.

    Args:
        distance: "l2", "l1" or "squared", the square of L2.
    """

    _takes_previous = True

    def __init__(
        self,
        num_users: int,
        num_items: int,
        *,
        embed_dim: int = 10,
        distance: str = "l2",
        sparse: bool = False,
    ) -> None:
        require_choice(self, "distance", distance, ("l2", "l1", "squared"))
        super().__init__(num_users, num_items, "bpr", embed_dim, 0.0, sparse)
        self.distance = distance
        self._previous = FieldOffsets([Field("previous", num_items)])
        self.item_embedding.init_std = embed_dim**-0.5  # so that a reset gives about unit length too
        self.item_embedding.weight.detach().copy_(_unit_vectors(num_items, embed_dim))
        self.item_bias = IdEmbedding(num_items, 1, 0.0, sparse)
        self.translation = nn.Parameter(_unit_vectors(embed_dim))

    def forward(self, users: Tensor | None, items: Tensor, previous: Tensor) -> Tensor:  # type: ignore[override]
        """users [B], items [B] or [B,N], previous [B] -> scores, shaped like items."""
        query = self._query(*self._context(users, previous))
        return self._closeness(query, self._checked("items", items, query.shape[0], "B", "BN")).reshape(
            items.shape
        )

    def loss(  # type: ignore[override]
        self, users: Tensor | None, items: Tensor, negatives: Tensor, previous: Tensor, *, l2: float = 0.0
    ) -> Tensor:
        """BPR, as a mean, with negatives [B] or [B,N]. `l2` applies to g, beta and t_u."""
        users, previous = self._context(users, previous)
        candidates = self._candidates(items, negatives, previous.shape[0])
        # One lookup a table, since each would form a gradient as large as the table.
        vectors, bias = self.item_embedding(torch.cat([previous, candidates], 1)), self.item_bias(candidates)
        start, targets = vectors.split([1, candidates.shape[1]], 1)
        offsets = [] if users is None else [self.user_embedding(users)]
        scores = bias.squeeze(2) - self._distance(sum(offsets, start + self.translation) - targets)
        return self._penalised(bpr(scores), l2, lambda: [vectors, bias, *offsets])

    def recommend(  # type: ignore[override]
        self,
        users: Tensor | None,
        k: int = 10,
        *,
        previous: Tensor,
        seen: Interactions | None = None,
        chunk_size: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The best k items to follow `previous`. Otherwise as in the other matching models."""
        users, previous = self._context(users, previous)
        query = self._query(users, previous)
        return self._top_k(
            lambda rows, items: self._closeness(query[rows], items), users, len(query), k, seen, chunk_size
        )

    def project_(self) -> None:
        """Scale each item vector back into the unit ball. Call it after every update."""
        into_unit_ball_(self.item_embedding)

    def _project_moved_(self) -> None:
        moved_into_unit_ball_(self.item_embedding)

    def _context(self, users: Tensor | None, previous: Tensor) -> tuple[Tensor | None, Tensor]:
        if users is None:
            return None, self._checked("previous", previous, None, "B")
        users = self._checked("users", users, None, "B")
        return users, self._checked("previous", previous, users.shape[0], "B")

    def _query(self, users: Tensor | None, previous: Tensor) -> Tensor:
        """g_i + t + t_u, [B,1,embed_dim]."""
        query = self.item_embedding(previous) + self.translation
        return query if users is None else query + self.user_embedding(users)

    def _closeness(self, query: Tensor, items: Tensor) -> Tensor:
        return self.item_bias(items).squeeze(2) - self._distance(query - self.item_embedding(items))

    def _distance(self, gap: Tensor) -> Tensor:
        if self.distance == "squared":
            return gap.square().sum(2)
        return torch.linalg.vector_norm(gap, 1 if self.distance == "l1" else 2, dim=2)


def _unit_vectors(*shape: int) -> Tensor:
    return functional.normalize(torch.randn(shape), dim=-1)
