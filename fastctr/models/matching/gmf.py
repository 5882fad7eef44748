from torch import Tensor

from .._checks import require_choice
from .._mlp import linear
from ._base import MatchingModel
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

    def _score(self, users: Tensor, items: Tensor) -> Tensor:
        return self.head(self.user_embedding(users) * self.item_embedding(items))
