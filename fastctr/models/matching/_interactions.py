"""Which items each user has seen."""

import torch
from torch import Tensor

from .._checks import require_choice, require_ids, require_sizes
from . import _neighbours
from ._sampling import with_replacement, without_replacement


class Interactions:
    """The set of pairs (users[n], items[n]), for negative sampling, neighbour lists and `recommend`.

    It is kept on the device of `users`. Results come on the device of each query.
    """

    def __init__(self, num_users: int, num_items: int, users: Tensor, items: Tensor) -> None:
        require_sizes(self, num_users=num_users, num_items=num_items)
        require_ids(self, "users", users, "B")
        require_ids(self, "items", items, "B", batch=len(users))
        self.num_users, self.num_items = int(num_users), int(num_items)
        self._device = users.device
        users, items = self._local("users", users, num_users), self._local("items", items, num_items)
        # A pair is the key user * num_items + item. The last key is past all pairs, and ends every search.
        end = users.new_full((1,), self.num_users * self.num_items)
        self._keys = torch.cat([users * num_items + items, end]).unique()
        owners = self._keys[:-1] // num_items
        self._counts = owners.bincount(minlength=num_users)
        self._starts = self._counts.cumsum(0) - self._counts
        # The same keys with each item replaced by the number of unseen items below it.
        self._gaps = self._keys[:-1] - (torch.arange(len(owners), device=self._device) - self._starts[owners])

    def __len__(self) -> int:
        """The number of distinct pairs."""
        return len(self._gaps)

    def __repr__(self) -> str:
        return f"Interactions(num_users={self.num_users}, num_items={self.num_items}, pairs={len(self)})"

    def contains(self, users: Tensor, items: Tensor) -> Tensor:
        """Whether each user has seen each item: users [B], items [B] or [B,N] -> bool, shaped like items."""
        require_ids(self, "users", users, "B")
        require_ids(self, "items", items, "B", "BN", batch=len(users))
        first = self._local("users", users, self.num_users) * self.num_items
        keys = (first if items.dim() == 1 else first[:, None]) + self._local("items", items, self.num_items)
        return (self._keys[torch.searchsorted(self._keys, keys.contiguous())] == keys).to(items.device)

    def sample_negatives(
        self,
        users: Tensor,
        count: int = 1,
        *,
        distinct: bool = False,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Items drawn uniformly from those that each user has not seen: [B] -> [B,count].

        With `distinct`, no row repeats an item. A user with too few unseen items is a ValueError.
        """
        require_ids(self, "users", users, "B")
        require_sizes(self, count=count)
        local = self._local("users", users, self.num_users)
        unseen = self.num_items - self._counts[local]
        if (short := unseen < (count if distinct else 1)).any():
            user, left = int(local[short][0]), int(unseen[short][0])
            raise ValueError(
                f"Interactions: user {user} has seen all {self.num_items} items, so has no negative"
                if left == 0
                else f"Interactions: user {user} has {left} unseen items, too few for {count} distinct ones"
            )
        # The unseen item of rank r is r plus the number of seen items with at most r unseen ones below them.
        ranks = (without_replacement if distinct else with_replacement)(unseen, count, generator)
        passed = torch.searchsorted(self._gaps, local[:, None] * self.num_items + ranks, right=True)
        return (ranks + passed - self._starts[local, None]).to(users.device)

    def neighbours(
        self, size: int = 20, *, method: str = "direct", generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """NNCF's lists, on the CPU: [num_users,size] item ids and [num_items,size] user ids, padded with -1.

        Args:
            method: "direct" draws a node's partners with replacement. "knn" draws them without, and tops a
                short list up with the nodes most similar to one of them. "community" draws from the nodes of
                the other kind in its Louvain community.
        """
        require_sizes(self, size=size)
        require_choice(self, "method", method, ("direct", "knn", "community"))
        keys, shape = self._keys[:-1].cpu(), (self.num_users, self.num_items)
        users, items = keys // self.num_items, keys % self.num_items
        if method == "community":
            return _neighbours.community(users, items, shape, size, generator)
        if method == "knn":
            return (
                _neighbours.nearest(users, items, shape, size, generator),
                _neighbours.nearest(items, users, shape[::-1], size, generator),
            )
        return (
            _neighbours.direct(users, items, self.num_users, size, generator),
            _neighbours.direct(items, users, self.num_items, size, generator),
        )

    def _places_in_tile(self, users: Tensor, items: slice) -> tuple[Tensor, Tensor]:
        """The rows and columns of the pairs in a tile of checked users [B] by a range of items."""
        lowest = users.to(self._device) * self.num_items + items.start
        starts = torch.searchsorted(self._keys, lowest)
        ends = torch.searchsorted(self._keys, lowest + (items.stop - items.start))
        counts = ends - starts
        rows = torch.repeat_interleave(counts)
        places = torch.arange(len(rows), device=self._device) + (ends - counts.cumsum(0)).index_select(
            0, rows
        )
        columns = self._keys.index_select(0, places) - lowest.index_select(0, rows)
        return rows.to(users.device), columns.to(users.device)

    def _local(self, name: str, ids: Tensor, size: int) -> Tensor:
        """The ids as int64 on our device, checked."""
        ids = ids.to(self._device, torch.int64)
        if (bad := (ids < 0) | (ids >= size)).any():
            raise IndexError(f"Interactions: {name} must be from 0 to {size - 1}, got {int(ids[bad][0])}")
        return ids
