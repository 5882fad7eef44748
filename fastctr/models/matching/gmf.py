from torch import Tensor

from .._mlp import linear
from ._base import MatchingModel
from ._checks import require_choice, require_sizes
from ._losses import OBJECTIVES
from ._tables import Table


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
        require_sizes(self, embed_dim=embed_dim)
        require_choice(self, "objective", objective, list(OBJECTIVES))
        super().__init__(num_users, num_items, objective)
        self.user_embedding = Table(num_users, embed_dim, init_std, sparse)
        self.item_embedding = Table(num_items, embed_dim, init_std, sparse)
        self.head = linear(embed_dim, 1, bias=objective == "bce")

    def _score(self, users: Tensor, items: Tensor) -> Tensor:
        return self.head(self.user_embedding(users) * self.item_embedding(items))
