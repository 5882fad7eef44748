"""What the matching models share: checks, the loss and top-k."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._checks import require_ids, require_sizes, require_tensor
from .._field import Field
from .._model import Model, evaluating
from .._offsets import FieldOffsets
from .._recipe import Recipe
from ._interactions import Interactions
from ._losses import OBJECTIVES
from ._tables import IdEmbedding
from ._top_k import top_k, without_seen


class MatchingModel(Model):
    """The base of the models that score a user against an item. Higher is better.

    Attributes:
        num_negatives: how many negatives the paper draws for each positive.
    """

    num_negatives = 1
    # At 0.001 the small models rank by popularity for about as many epochs as early stopping allows.
    recipe: ClassVar[Recipe] = Recipe(rate=0.005)
    _takes_previous: ClassVar[bool] = False  # whether each method also takes each user's previous item
    _takes_neighbours: ClassVar[bool] = False  # whether it is built with `Interactions.neighbours`
    _chunk_size = 1 << 16  # pairs that `recommend` scores at a time

    def __init__(
        self, num_users: int, num_items: int, objective: str, embed_dim: int, init_std: float, sparse: bool
    ) -> None:
        super().__init__()
        require_sizes(self, num_users=num_users, num_items=num_items, embed_dim=embed_dim)
        self.num_users, self.num_items, self._objective = int(num_users), int(num_items), objective
        if objective == "bce":
            self.num_negatives = 4
        self._users = FieldOffsets([Field("users", num_users)])
        self._items = FieldOffsets([Field("items", num_items)])
        self._negatives = FieldOffsets([Field("negatives", num_items)])
        self.user_embedding = IdEmbedding(num_users, embed_dim, init_std, sparse)
        self.item_embedding = IdEmbedding(num_items, embed_dim, init_std, sparse)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        """users [B], items [B] or [B,N] -> scores, shaped like items."""
        users = self._checked("users", users, None, "B")
        return self._score(users, self._checked("items", items, users.shape[0], "B", "BN")).reshape(
            items.shape
        )

    def loss(self, users: Tensor, items: Tensor, negatives: Tensor, *, l2: float = 0.0) -> Tensor:
        """The paper's loss, as a mean: users [B], items [B], negatives [B] or [B,N] -> a scalar.

        `l2` weighs the squared norm of the embeddings that a sample uses, averaged over the batch.
        """
        users = self._checked("users", users, None, "B")
        candidates = self._candidates(items, negatives, users.shape[0])
        return self._penalised(
            self._data_loss(users, candidates), l2, lambda: self._embeddings(users, candidates)
        )

    def recommend(
        self, users: Tensor, k: int = 10, *, seen: Interactions | None = None, chunk_size: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each user's best k of all items, in eval mode: users [B] -> scores [B,k] and items [B,k].

        Ties go to the lower id. A row that runs out of items ends in item -1 with score -inf.

        Args:
            seen: the pairs to leave out.
            chunk_size: the most pairs to score at a time, which bounds the memory.
        """
        users = self._checked("users", users, None, "B")
        return self._top_k(
            lambda rows, items: self._score(users[rows], items), users, users.shape[0], k, seen, chunk_size
        )

    @classmethod
    def _pretraining(cls, options: Mapping[str, Any]) -> dict[str, Callable[[int, int], "MatchingModel"]]:
        """The models to train first, by name. Each is built from the numbers of users and items."""
        return {}

    def _start_from(self, trained: Mapping[str, Any]) -> None:
        """Take weights from the models of `_pretraining`, under the same names."""

    def _project_moved_(self) -> None:
        """`project_`, if the model has it, for the rows that the last step moved."""

    def _score(self, users: Tensor, items: Tensor) -> Tensor:
        """users [B,1] and items [B,N] or [1,N] -> the B * N scores, in any shape."""
        raise NotImplementedError

    def _data_loss(self, users: Tensor, items: Tensor) -> Tensor:
        """users [B,1] and items [B,1+N], the positive first. One pass, so that batch norm sees both kinds."""
        return OBJECTIVES[self._objective](self._score(users, items).reshape(items.shape))

    def _embeddings(self, users: Tensor, items: Tensor) -> list[Tensor]:
        """The embeddings that `l2` applies to, each [B,...]."""
        return [self.user_embedding(users), self.item_embedding(items)]

    def _checked(self, name: str, ids: Tensor, batch: int | None, *layouts: str) -> Tensor:
        """The argument `name` as int64 [B,N], with N = 1 for a vector."""
        if not torch.jit.is_tracing():  # where sizes are tensors
            require_ids(self, name, ids, *layouts, batch=batch)
        require_tensor(self, name, ids, self.item_embedding.weight.device)
        rows = getattr(self, f"_{name}")(ids)
        return rows.unsqueeze(1) if rows.dim() == 1 else rows

    def _candidates(self, items: Tensor, negatives: Tensor, batch: int) -> Tensor:
        items = self._checked("items", items, batch, "B")
        negatives = self._checked("negatives", negatives, batch, "B", "BN")
        if negatives.shape[1] == 0:
            raise self._error("negatives must have at least one column")
        return torch.cat([items, negatives], 1)

    def _penalised(self, loss: Tensor, l2: float, rows: Callable[[], list[Tensor]]) -> Tensor:
        if not l2 >= 0:
            raise self._error(f"l2 must be at least 0, got {l2}")
        return (
            loss + l2 * torch.cat([row.flatten(1) for row in rows()], 1).square().sum(1).mean()
            if l2
            else loss
        )

    def _top_k(
        self,
        score: Callable[[slice, Tensor], Tensor],
        users: Tensor | None,
        batch: int,
        k: int,
        seen: Interactions | None,
        chunk_size: int | None,
    ) -> tuple[Tensor, Tensor]:
        weight = self.item_embedding.weight
        chunk_size = self._chunk_size if chunk_size is None else chunk_size
        self._check_top_k(users, k, seen, chunk_size)

        def tile_score(rows: slice, items: slice) -> Tensor:
            ids = torch.arange(items.start, items.stop, device=weight.device)
            return score(rows, ids[None]).reshape(-1, len(ids)).to(weight.dtype)

        unseen_score = without_seen(tile_score, seen, None if users is None else users[:, 0])
        with torch.no_grad(), evaluating(self):
            return top_k(unseen_score, batch, self.num_items, k, chunk_size, weight)

    def _check_top_k(self, users: Tensor | None, k: int, seen: Interactions | None, chunk_size: int) -> None:
        require_sizes(self, k=k, chunk_size=chunk_size)
        if seen is None:
            return
        if not isinstance(seen, Interactions):
            raise TypeError(f"{type(self).__name__}: seen must be an Interactions, got {type(seen).__name__}")
        if (seen.num_users, seen.num_items) != (self.num_users, self.num_items):
            raise self._error(f"seen must have {self.num_users} users and {self.num_items} items, got {seen}")
        if users is None:
            raise self._error("seen needs users, got None")
