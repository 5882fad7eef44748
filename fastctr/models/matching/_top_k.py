"""The best k items for each user, from scores that are formed a tile at a time.

The order is that of a stable descending sort: NaN first, and ties to the lower id. `topk` is far faster than
that sort but leaves ties open, so it does the work, and only the rows in which it met a tie are put right.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ._interactions import Interactions
from ._sampling import PADDING

# The scores of a slice of the batch's rows against a slice of the items, in a tensor that may be overwritten.
TileScores = Callable[[slice, slice], Tensor]

_LEAST_GROUP = 4  # smaller groups of columns save less than they cost
_LEAST_GROUPED_TILE = 1 << 14


def slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def without_seen(score: TileScores, seen: Interactions | None, users: Tensor | None) -> TileScores:
    """`score` with -inf for the pairs in `seen`. users [B]."""
    if seen is None or users is None:
        return score

    def unseen_score(rows: slice, items: slice) -> Tensor:
        tile = score(rows, items)
        tile[seen._places_in_tile(users[rows], items)] = -math.inf
        return tile

    return unseen_score


def top_k(
    score: TileScores, batch: int, num_items: int, k: int, chunk_size: int, like: Tensor
) -> tuple[Tensor, Tensor]:
    """Scores and items, [batch,k] each. `score` is asked for at most `chunk_size` pairs at a time.

    Tiles are as near square as the sizes allow, so that the work on each user and on each item is shared.
    The scores are in the dtype and on the device of `like`.
    """
    width = min(num_items, chunk_size // max(1, min(batch, math.isqrt(chunk_size))))
    scores = like.new_empty((batch, k))
    items = torch.empty((batch, k), dtype=torch.int64, device=like.device)
    for rows in slices(batch, chunk_size // width):
        scores[rows], items[rows] = top_k_of_rows(score, rows, num_items, k, width)
    return scores, items


def top_k_of_rows(
    score: TileScores, rows: slice, num_items: int, k: int, width: int
) -> tuple[Tensor, Tensor]:
    """`top_k` for one slice of rows, in tiles of `width` items."""
    first, *others = slices(num_items, width)
    scores, items = best_columns(score(rows, first), k)
    for candidates in others:
        tile = score(rows, candidates)
        # A later item loses a tie, so it must be above the last of a full list.
        if scores.shape[1] == k and bool((tile.amax(1) <= scores[:, -1]).all()):
            continue
        tile_scores, columns = best_columns(tile, k)
        scores, places = best_columns(torch.cat([scores, tile_scores], 1), k)
        items = torch.cat([items, columns + candidates.start], 1).gather(1, places)
    return padded(scores, items, k)


def padded(scores: Tensor, items: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Lists of k, in which a score of -inf has no item."""
    if missing := k - scores.shape[1]:
        scores, items = (
            functional.pad(scores, (0, missing), value=-math.inf),
            functional.pad(items, (0, missing)),
        )
    return scores, items.masked_fill(scores == -math.inf, PADDING)


def best_columns(tile: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The first k scores and columns of each row's stable descending sort."""
    scores, columns = _largest(tile, min(k + 1, tile.shape[1]))
    apart = scores[:, :-1] > scores[:, 1:]  # false beside a NaN too
    scores, columns = scores[:, :k], columns[:, :k]
    if apart.all():
        return scores, columns
    if tile.shape[1] > k:
        cut = (~apart[:, -1]).nonzero()[:, 0]  # rows whose last place is tied with a column that was left out
        if len(cut):
            columns[cut] = _lowest_columns(tile[cut], scores[cut, -1:], k)
    tied = (~apart.all(1)).nonzero()[:, 0]
    ascending = columns[tied].sort(1).values
    scores[tied], order = tile[tied[:, None], ascending].sort(dim=1, descending=True, stable=True)
    columns[tied] = ascending.gather(1, order)
    return scores, columns


def _lowest_columns(tile: Tensor, last: Tensor, k: int) -> Tensor:
    """The columns ahead of the score `last`, [rows,1], and the lowest that equal it: k in all, unsorted."""
    level = (tile == last) | (tile.isnan() & last.isnan())
    ahead = ~(tile <= last) & ~last.isnan()
    width = tile.shape[1]
    keys = torch.where(level, torch.arange(width, device=tile.device), width).masked_fill_(ahead, -1)
    return keys.topk(k, largest=False, sorted=False).indices


def _largest(tile: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`tile.topk(count)`, which on the CPU takes one score at a time, while `amax` takes a vector of them.

    So a wide tile's columns are dealt into groups, and only the `count` with the highest maxima are searched.
    """
    height, width = tile.shape
    size = math.isqrt(width // count)
    if size < _LEAST_GROUP or tile.numel() < _LEAST_GROUPED_TILE or not tile.is_cpu:
        return tile.topk(count)
    groups = width // size  # group g is the columns g, g + groups, g + 2 groups and so on
    grouped = size * groups
    maxima = tile[:, :grouped].unflatten(1, (size, groups)).amax(1)
    leaders = maxima.topk(count, sorted=False).indices
    members = (leaders[:, None] + torch.arange(0, grouped, groups)[:, None]).flatten(1)
    columns = torch.cat([members, torch.arange(grouped, width).expand(height, -1)], 1)
    scores, places = tile.gather(1, columns).topk(count)
    return scores, columns.gather(1, places)
