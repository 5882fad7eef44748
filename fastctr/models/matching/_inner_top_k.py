"""Top-k where a score is a query's inner product with an item's vector, plus a constant.

A matrix product is the fast way to these scores, but how it rounds one depends on where that lies in the
tile, so equal vectors need not tie. It therefore only draws up a shortlist, a little longer than k. The
shortlist is scored again by a sum that treats every pair alike. A row whose shortlist ends too near its
chosen items for rounding to be ruled out has all its items scored by that sum.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ._interactions import Interactions
from ._sampling import PADDING
from ._top_k import best_columns, padded, slices, top_k, top_k_of_rows, without_seen

CHUNK_SIZE = 1 << 21  # a pair takes one number here, not one for each dimension
_SHARING_USERS = 128  # enough to share the reading of an item's vector
_ITEMS_A_PLACE = 256  # a tile this many times as wide as the shortlist makes merging cheap
_MOST_TERMS = 1 << 17  # of the sums that are formed at a time, so that they stay in the cache
_FEW_TERMS = 1 << 18  # summing this many for all items costs less than a shortlist does


class InnerTopK:
    """The best k items for queries.

    Args:
        vectors: [num_items,D], float32 or float64
        bias: [1], added to every score
        chunk_size: the most pairs to score at a time
    """

    def __init__(
        self, vectors: Tensor, bias: Tensor | None, k: int, seen: Interactions | None, chunk_size: int
    ) -> None:
        self.vectors, self.bias, self.k, self.seen, self.chunk_size = vectors, bias, k, seen, chunk_size
        self.num_items, self.dim = vectors.shape
        self.length = min(k + 4 + k // 32, self.num_items + 1)  # of the shortlist
        self.summed_pairs = max(1, min(chunk_size, _MOST_TERMS) // self.dim)

    def __call__(self, users: Tensor, queries: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """users [B], and a function from some of them to their queries [n,D] -> scores and items, [B,k]."""
        if len(users) * self.vectors.numel() <= min(self.chunk_size, _FEW_TERMS):
            return self._best_by_sums(users, queries(users))
        width = max(self.chunk_size // max(1, min(len(users), _SHARING_USERS)), _ITEMS_A_PLACE * self.length)
        width = min(width, self.num_items, self.chunk_size)
        scores, items = self.vectors.new_empty((len(users), self.k)), users.new_empty((len(users), self.k))
        for rows in slices(len(users), max(1, self.chunk_size // max(width, self.dim))):
            scores[rows], items[rows] = self._best(users[rows], queries(users[rows]), width)
        return scores, items

    def _best(self, users: Tensor, queries: Tensor, width: int) -> tuple[Tensor, Tensor]:
        def product(rows: slice, items: slice) -> Tensor:
            return functional.linear(queries[rows], self.vectors[items])

        estimates, shortlist = top_k_of_rows(
            without_seen(product, self.seen, users), slice(None), self.num_items, self.length, width
        )
        shortlist, order = shortlist.sort(1)  # so that a tie goes to the lower id
        absent = shortlist == PADDING
        sums, errors = self._rescored(queries, shortlist.clamp(min=0))
        scores, places = best_columns(sums.masked_fill_(absent, -math.inf), self.k)
        scores, items = padded(scores, shortlist.gather(1, places), self.k)

        # No item off the list has an estimate above the last one on it. A NaN leaves its row unsettled.
        floors = (estimates.gather(1, order) - errors).masked_fill_(absent, math.inf)
        settled = (estimates[:, -1:] <= floors.gather(1, places)).all(1)
        if not settled.all():
            unsettled = (~settled).nonzero()[:, 0]
            scores[unsettled], items[unsettled] = self._best_by_sums(users[unsettled], queries[unsettled])
        return scores, items

    def _rescored(self, queries: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        """The scores of items [n,L], and how far below each one's estimate an equal item's may lie."""
        sums, magnitudes = queries.new_empty(items.shape), queries.new_empty(items.shape)
        width = min(self.length, self.summed_pairs)
        scratch = queries.new_empty((min(items.numel(), self.summed_pairs), self.dim))
        for rows in slices(len(items), self.summed_pairs // width):
            for columns in slices(self.length, width):
                some = items[rows, columns]
                vectors = torch.index_select(self.vectors, 0, some.flatten(), out=scratch[: some.numel()])
                terms = vectors.view(*some.shape, self.dim).mul_(queries[rows, None])
                sums[rows, columns] = terms.sum(2)
                magnitudes[rows, columns] = terms.abs_().sum(2)
        scores = self._with_bias(sums)
        # In any order, a sum of D products is within D eps / 2 of their magnitude. Two items have four sums.
        errors = torch.add(scores.abs(), magnitudes, alpha=self.dim).mul_(2 * torch.finfo(sums.dtype).eps)
        return scores, errors

    def _best_by_sums(self, users: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        def summed(rows: slice, items: slice) -> Tensor:
            return self._with_bias((self.vectors[items].contiguous() * queries[rows, None]).sum(2))

        score, pairs = without_seen(summed, self.seen, users), max(1, self.chunk_size // self.dim)
        return top_k(score, len(users), self.num_items, self.k, pairs, self.vectors)

    def _with_bias(self, sums: Tensor) -> Tensor:
        return sums if self.bias is None else sums.add_(self.bias)
