from numbers import Real

import torch
from torch import Tensor, nn

from .._checks import require_sizes
from .._recipe import Recipe
from ._base import MatchingModel
from ._losses import hinge
from ._tables import into_unit_ball_, moved_into_unit_ball_


class LRML(MatchingModel):
    """-||p + r - q||^2, where r = M^T softmax(K (p * q)). Trained by a hinge loss.

    Latent Relational Metric Learning via Memory-based Attention for Collaborative Ranking, 2018.

    Args:
        memory_size: the rows of the keys K and the memory M.
        margin: of the hinge.
        share_relation: in `loss`, the negatives use the positive pair's r. Otherwise each has its own.
    """

    # A relation shared with the negatives learns to point at the positive, which serving cannot do.
    recipe = Recipe(rate=0.005, options={"share_relation": False})

    def __init__(
        self,
        num_users: int,
        num_items: int,
        *,
        embed_dim: int = 10,
        memory_size: int = 20,
        margin: float = 0.2,
        share_relation: bool = True,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        require_sizes(self, memory_size=memory_size)
        if not isinstance(margin, float | Real) or not margin >= 0:
            raise ValueError(f"LRML: margin must be at least 0, got {margin!r}")
        super().__init__(num_users, num_items, "hinge", embed_dim, init_std, sparse)
        self.margin, self.share_relation = margin, share_relation
        self.keys = nn.Parameter(nn.init.xavier_uniform_(torch.empty(memory_size, embed_dim)))
        self.memory = nn.Parameter(nn.init.xavier_uniform_(torch.empty(memory_size, embed_dim)))

    def project_(self) -> None:
        """Scale each user and item vector back into the unit ball. Call it after every update."""
        into_unit_ball_(self.user_embedding)
        into_unit_ball_(self.item_embedding)

    def _project_moved_(self) -> None:
        moved_into_unit_ball_(self.user_embedding)
        moved_into_unit_ball_(self.item_embedding)

    def _score(self, users: Tensor, items: Tensor, first_relation: bool = False) -> Tensor:
        p, q = self.user_embedding(users), self.item_embedding(items)
        attention = ((p * (q[:, :1] if first_relation else q)) @ self.keys.T).softmax(2)
        return -(p + attention @ self.memory - q).square().sum(2)

    def _data_loss(self, users: Tensor, items: Tensor) -> Tensor:
        return hinge(self._score(users, items, self.share_relation), self.margin)
