from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _mlp
from .._checks import require_sizes
from ._base import MatchingModel
from ._tables import IdEmbedding, concatenated
from .gmf import GMF
from .mlp import MLP

_MLP_EMBED_DIM = 32


class NeuMF(MatchingModel):
    """head([p * q; MLP([p'; q'])]), trained by binary cross entropy. Neural Collaborative Filtering, 2017.

    Args:
        embed_dim: of p and q.
        mlp_embed_dim: of p' and q'. By default 32, or `embed_dim` if they are shared.
        share_embeddings: p' is p and q' is q.
    """

    def __init__(
        self,
        num_users: int,
        num_items: int,
        *,
        embed_dim: int = 8,
        mlp_embed_dim: int | None = None,
        hidden: Sequence[int] = (32, 16, 8),
        share_embeddings: bool = False,
        dropout: float = 0.0,
        batch_norm: bool = False,
        init_std: float = 0.01,
        sparse: bool = False,
    ) -> None:
        if mlp_embed_dim is None:
            mlp_embed_dim = embed_dim if share_embeddings else _MLP_EMBED_DIM
        require_sizes(self, embed_dim=embed_dim, mlp_embed_dim=mlp_embed_dim)
        if share_embeddings and mlp_embed_dim != embed_dim:
            raise ValueError(
                f"NeuMF: share_embeddings needs mlp_embed_dim = embed_dim = {embed_dim}, got {mlp_embed_dim}"
            )
        super().__init__(num_users, num_items, "bce", embed_dim, init_std, sparse)
        self.share_embeddings = share_embeddings
        if not share_embeddings:
            self.mlp_user_embedding = IdEmbedding(num_users, mlp_embed_dim, init_std, sparse)
            self.mlp_item_embedding = IdEmbedding(num_items, mlp_embed_dim, init_std, sparse)
        self.mlp = _mlp.MLP(2 * mlp_embed_dim, hidden, dropout=dropout, batch_norm=batch_norm)
        self.head = _mlp.linear(embed_dim + self.mlp.out_features, 1)

    @classmethod
    def _pretraining(cls, options: Mapping[str, Any]) -> dict[str, Callable[[int, int], MatchingModel]]:
        if options["share_embeddings"]:
            raise ValueError("NeuMF cannot start from a GMF and an MLP with share_embeddings")
        tables = {key: options[key] for key in ("init_std", "sparse")}
        tower = {key: options[key] for key in ("hidden", "dropout", "batch_norm")}
        return {
            "GMF": partial(GMF, embed_dim=options["embed_dim"], **tables),
            "MLP": partial(MLP, embed_dim=options["mlp_embed_dim"] or _MLP_EMBED_DIM, **tables, **tower),
        }

    def _start_from(self, trained: Mapping[str, Any]) -> None:
        self.init_from(trained["GMF"], trained["MLP"])

    def _score(self, users: Tensor, items: Tensor) -> Tensor:
        p, q = self.user_embedding(users), self.item_embedding(items)
        product = (p * q).flatten(0, 1)
        if not self.share_embeddings:
            p, q = self.mlp_user_embedding(users), self.mlp_item_embedding(items)
        return self.head(torch.cat([product, self.mlp(concatenated(p, q))], 1))

    def _embeddings(self, users: Tensor, items: Tensor) -> list[Tensor]:
        own = (
            [] if self.share_embeddings else [self.mlp_user_embedding(users), self.mlp_item_embedding(items)]
        )
        return super()._embeddings(users, items) + own

    @torch.no_grad()
    def init_from(self, gmf: GMF, mlp: MLP, *, alpha: float = 0.5) -> None:
        """Copy a trained GMF and MLP, so that the score is alpha gmf(u, i) + (1 - alpha) mlp(u, i)."""
        if not (isinstance(gmf, GMF) and isinstance(mlp, MLP)):
            raise TypeError(
                f"NeuMF: expected a GMF and an MLP, got {type(gmf).__name__} and {type(mlp).__name__}"
            )
        if self.share_embeddings:
            raise ValueError("NeuMF: with share_embeddings, one pair of tables cannot hold both models' own")
        if not 0 <= alpha <= 1:
            raise ValueError(f"NeuMF: alpha must be from 0 to 1, got {alpha}")
        state = gmf.state_dict()
        for name, tensor in mlp.state_dict().items():
            state[f"mlp_{name}" if name.endswith("_embedding.weight") else name] = tensor
        state["head.weight"] = torch.cat([alpha * gmf.head.weight, (1 - alpha) * mlp.head.weight], 1)
        state["head.bias"] = (1 - alpha) * mlp.head.bias + (
            0 if gmf.head.bias is None else alpha * gmf.head.bias
        )

        # load_state_dict would copy the tensors that fit before it raised.
        own, given = (
            {name: list(t.shape) for name, t in each.items()} for each in (self.state_dict(), state)
        )
        for name in own | given:
            if own.get(name) != given.get(name):
                raise ValueError(
                    f"NeuMF: {name} is {own.get(name, 'absent')} here, "
                    f"but {given.get(name, 'absent')} in the trained models"
                )
        self.load_state_dict(state)
