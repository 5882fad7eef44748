import torch
from torch import Tensor

from .._checks import require_choice
from .._mlp import linear
from ._base import MatchingModel
from ._inner_top_k import CHUNK_SIZE, InnerTopK
from ._interactions import Interactions
from ._losses import OBJECTIVES


class GMF(MatchingModel):
    """Generalised matrix factorisation: head(p * q). Neural Collaborative Filtering, 2017.

    Args:
        objective: "bce" or "bpr". BPR cannot see a bias, so with it the head has none.
    """

    def __init__(
        self,
        num_users: int,
        num_items: int,
        *,
        embed_dim: int = 8,
        objective: str = "bce",
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        require_choice(self, "objective", objective, list(OBJECTIVES))
        super().__init__(num_users, num_items, objective, embed_dim, init_std, sparse)
        self.head = linear(embed_dim, 1, bias=objective == "bce")

    def recommend(
        self, users: Tensor, k: int = 10, *, seen: Interactions | None = None, chunk_size: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """As in the other matching models. In float32 and float64 it ranks by a matrix product."""
        vectors = self.item_embedding.weight
        if vectors.dtype not in (torch.float32, torch.float64):
            return super().recommend(users, k, seen=seen, chunk_size=chunk_size)
        users = self._checked("users", users, None, "B")[:, 0]
        chunk_size = CHUNK_SIZE if chunk_size is None else chunk_size
        self._check_top_k(users, k, seen, chunk_size)
        search = InnerTopK(vectors, self.head.bias, k, seen, chunk_size)
        with torch.no_grad(), torch.autocast(vectors.device.type, enabled=False):
            return search(users, lambda some: self.user_embedding(some) * self.head.weight)

    def _score(self, users: Tensor, items: Tensor) -> Tensor:
        return self.head(self.user_embedding(users) * self.item_embedding(items))
