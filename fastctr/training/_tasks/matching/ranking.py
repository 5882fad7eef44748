"""HR@k and NDCG@k of a matching model.

A held-out item's rank is the number of its rivals that the model does not score strictly lower, so a tie or a
NaN counts against the model. Its rivals are the items that its user is not known to have chosen: all of them,
or a sample. A rank below k is a hit, which adds 1 to HR@k and 1 / log2(rank + 2) to NDCG@k. Both are means.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ....models.matching import Interactions
from ....models.matching._base import MatchingModel

_ROWS = 1 << 12  # held-out rows whose rivals are drawn, or whose best items are listed, at a time


def context(model: MatchingModel, previous: Tensor) -> dict[str, Tensor]:
    """The keyword arguments that `model` takes besides users and items."""
    return {"previous": previous} if model._takes_previous else {}


@torch.no_grad()
def score(model: MatchingModel, users: Tensor, items: Tensor, previous: Tensor) -> Tensor:
    """users [B], items [B,N], previous [B] -> scores [B,N] on the CPU, in bounded memory."""
    device = model.item_embedding.weight.device
    height = max(1, model._chunk_size // items.shape[1])
    pieces = zip(*(ids.to(device).split(height) for ids in (users, items, previous)), strict=True)
    return torch.cat([model(u, i, **context(model, p)).cpu() for u, i, p in pieces])


def summarise(ranks: Tensor, cutoffs: Sequence[int]) -> dict[str, float | None]:
    """The metrics at each k, from ranks counted from 0. With no ranks they are undefined: None."""
    metrics: dict[str, float | None] = {}
    for k in cutoffs:
        hits = ranks[ranks < k].double()
        for name, total in (("hr", len(hits)), ("ndcg", float((hits + 2).log2().reciprocal().sum()))):
            metrics[f"{name}@{k}"] = total / len(ranks) if len(ranks) else None
    return metrics


def _ranks(own: Tensor, others: Tensor, rival: Tensor | bool = True) -> Tensor:
    """own [B,1], others [B,N], of which `rival` marks those that count -> [B]."""
    return (~(others < own) & rival).sum(1).double().masked_fill(own[:, 0].isnan(), math.inf)


class Ranking:
    """Held-out rows with their rivals, which stay the same for every model that is ranked.

    Args:
        history: the pairs that came before, as [2,H]. None of them is a held-out pair.
        users, items, previous: [B] each, the held-out rows. No pair comes twice.
        sample: how many rivals to draw for a row, or None for all. A user with no more than that gets all.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        history: Tensor,
        users: Tensor,
        items: Tensor,
        previous: Tensor,
        sample: int | None,
        seed: int,
    ) -> None:
        self._users, self._items, self._previous = users, items, previous
        known = torch.cat([history, torch.stack([users, items])], 1)
        self._history, self._known = Interactions(*shape, *history), Interactions(*shape, *known)
        self._held_out = users.bincount(minlength=shape[0])
        self._sampled = torch.zeros_like(users, dtype=torch.bool)
        self._rivals = torch.empty(0, 0, dtype=torch.int32)
        if sample is not None:
            self._sampled = shape[1] - known[0].bincount(minlength=shape[0])[users] > sample
            generator = torch.Generator().manual_seed(seed)
            self._rivals = torch.cat(
                [
                    self._known.sample_negatives(some, sample, distinct=True, generator=generator).int()
                    for some in users[self._sampled].split(_ROWS)
                ]
            )

    def ranks(self, model: MatchingModel, depth: int) -> Tensor:
        """Each row's rank under a model in eval mode. One of `depth` or more is only known to be that."""
        ranks = torch.empty(len(self._users), dtype=torch.float64)
        if self._sampled.any():
            for rows, rivals in zip(
                self._sampled.nonzero()[:, 0].split(_ROWS), self._rivals.split(_ROWS), strict=True
            ):
                candidates = torch.cat([self._items[rows, None], rivals], 1)
                scores = score(model, self._users[rows], candidates, self._previous[rows])
                ranks[rows] = _ranks(scores[:, :1], scores[:, 1:])
        if not self._sampled.all():
            for rows in (~self._sampled).nonzero()[:, 0].split(_ROWS):
                ranks[rows] = self._among_all(model, rows, depth)
        return ranks

    def _among_all(self, model: MatchingModel, rows: Tensor, depth: int) -> Tensor:
        """Finds each item in its user's top list, which is long enough to hold `depth` rivals.

        Its own score comes from that list too: a second call could round it differently, and break a tie.
        """
        device = model.item_embedding.weight.device
        users = self._users[rows]
        previous = self._previous[rows] if model._takes_previous else torch.zeros_like(users)
        queries, back = torch.stack([users, previous]).to(device).unique(dim=1, return_inverse=True)
        length = min(depth + int(self._held_out[users].max()), model.num_items)
        listed = model.recommend(queries[0], length, seen=self._history, **context(model, queries[1]))  # type: ignore[arg-type]
        scores, items = (each[back].cpu() for each in listed)
        found, place = (items == self._items[rows, None]).max(1, keepdim=True)
        rival = (items >= 0) & ~self._known.contains(users, items.clamp(min=0))
        return _ranks(scores.gather(1, place), scores, rival).masked_fill(~found[:, 0], math.inf)
