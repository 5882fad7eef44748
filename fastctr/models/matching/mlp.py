from collections.abc import Sequence

from torch import Tensor

from .. import _mlp
from ._base import MatchingModel
from ._tables import concatenated


class MLP(MatchingModel):
    """head(MLP([p; q])), trained by binary cross entropy. Neural Collaborative Filtering, 2017."""

    def __init__(
        self,
        num_users: int,
        num_items: int,
        *,
        embed_dim: int = 32,
        hidden: Sequence[int] = (32, 16, 8),
        dropout: float = 0.0,
        batch_norm: bool = False,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        super().__init__(num_users, num_items, "bce", embed_dim, init_std, sparse)
        self.mlp = _mlp.MLP(2 * embed_dim, hidden, dropout=dropout, batch_norm=batch_norm)
        self.head = _mlp.linear(self.mlp.out_features, 1)

    def _score(self, users: Tensor, items: Tensor) -> Tensor:
        return self.head(self.mlp(concatenated(self.user_embedding(users), self.item_embedding(items))))
