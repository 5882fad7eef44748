"""The best k items for each user, from scores that are formed a tile at a time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ._sampling import PADDING


def top_k(
    score: Callable[[slice, Tensor], Tensor],
    batch: int,
    num_items: int,
    k: int,
    chunk_size: int,
    like: Tensor,
) -> tuple[Tensor, Tensor]:
    """`score(rows, items)` gives [rows,N] for items [1,N], and is asked for at most `chunk_size` at a time.

    Tiles are as near square as the sizes allow, so that the work on each user and on each item is shared.
    The scores come in the dtype and on the device of `like`.
    """
    width = min(num_items, chunk_size // max(1, min(batch, math.isqrt(chunk_size))))
    height = chunk_size // width
    scores = like.new_full((batch, k), -math.inf)
    items = torch.full((batch, k), PADDING, device=like.device)
    for top in range(0, batch, height):
        rows = slice(top, top + height)
        for left in range(0, num_items, width):
            candidates = torch.arange(left, min(left + width, num_items), device=like.device)[None]
            tile = score(rows, candidates)
            # A stable sort breaks ties by id whatever the tiling, and keeps padding ahead of excluded items.
            ranked, order = torch.cat([scores[rows], tile], 1).sort(dim=1, descending=True, stable=True)
            scores[rows] = ranked[:, :k]
            items[rows] = torch.cat([items[rows], candidates.expand_as(tile)], 1).gather(1, order[:, :k])
    return scores, items
