"""Who chose what, in order and as ids: the split, and all that a model's folder knows of its data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....models import GMF
from ....models.matching._base import MatchingModel
from ..._engine.types import Metrics
from ..._store.files import load_tensors, read_json, save_tensors, write_json
from ..._store.migrations import upgraded_ids
from .choices import Choices, ChoiceTable
from .ranking import Ranking, summarise
from .settings import Matching

UNKNOWN = -1
_IDS, _PAIRS = "ids.json", "pairs.safetensors"


class Ids:
    """Text and its position in `names`. `written` has the user's own spelling of those that had another."""

    def __init__(self, names: Iterable[str], written: Mapping[str, str] | None = None) -> None:
        self.names = list(dict.fromkeys(names))
        self.written = {name: text for name, text in (written or {}).items() if text != name}
        self._positions = {name: n for n, name in enumerate(self.names)}

    def __len__(self) -> int:
        return len(self.names)

    def as_written(self) -> list[str]:
        return [self.written.get(name, name) for name in self.names]

    def encode(self, cells: Sequence[str] | np.ndarray) -> Tensor:
        found = (self._positions.get(cell, UNKNOWN) for cell in cells)
        return torch.from_numpy(np.fromiter(found, np.int64, len(cells)))


def without_repeats(choices: Choices) -> Choices:
    """Each pair's first row alone. A later one, if held out, would be among the training rows."""
    users, items = (Ids(cells).encode(cells).numpy() for cells in choices)
    first = np.sort(np.unique(users * len(items) + items, return_index=True)[1])
    return choices[0][first], choices[1][first]


def sorted_by_item(choices: Choices) -> bool:
    """Whether the rows' order follows the items, in the whole file or for each user, and so tells no time."""
    users, items = (Ids(cells).encode(cells).numpy() for cells in choices)
    order = users.argsort(kind="stable")
    same_user = np.diff(users[order]) == 0
    if same_user.sum() < 20:
        return False
    names = np.array(Ids(choices[1]).names, object)
    if np.count_nonzero(np.diff(items)) < min(1.05 * len(names), len(items) / 1.5):
        return True
    # As texts, and as numbers are sorted: the shorter first.
    for ranked in (names.argsort(), sorted(range(len(names)), key=lambda n: (len(names[n]), names[n]))):
        rising = np.diff(np.argsort(ranked)[items[order]])[same_user] > 0
        if not 0.01 < rising.mean() < 0.99:
            return True
    return False


def leave_out(choices: Choices, splits: Sequence[str]) -> dict[str, Choices]:
    """The last rows of each user, one for each of `splits`, and as "train" the rest.

    A user who would have nothing left gives up no row.
    """
    users = Ids(choices[0]).encode(choices[0])
    order, counts = users.argsort(stable=True), users.bincount()
    later = torch.empty_like(users)  # how many of its user's rows follow each
    later[order] = counts.cumsum(0)[users[order]] - 1 - torch.arange(len(users))
    part = torch.where(counts[users] > len(splits), len(splits) - later, 0).clamp(min=0).numpy()
    return {name: (choices[0][part == n], choices[1][part == n]) for n, name in enumerate(["train", *splits])}


def previous_items(pairs: Tensor) -> Tensor:
    """For each of [2,N] pairs in time order, the item before it of the same user, or UNKNOWN."""
    users, order = pairs[0].sort(stable=True)
    previous = torch.full_like(users, UNKNOWN)
    previous[order[1:]] = torch.where(users[1:] == users[:-1], pairs[1, order[:-1]], UNKNOWN)
    return previous


@dataclass(frozen=True)
class Log:
    """The ids are those of the training rows. Each split is [2,N], users over items, in time order.

    The split "read" has the other rows that were read, such as low ratings, and `strangers` has the items of
    the users that have no training row. `layout` is how the training file was read.
    """

    users: Ids
    items: Ids
    splits: dict[str, Tensor]
    strangers: dict[str, list[int]]
    layout: dict[str, Any]

    @classmethod
    def of(cls, splits: dict[str, Choices], files: Sequence[ChoiceTable], layout: dict[str, Any]) -> "Log":
        users, items = splits["train"]
        log = cls(
            Ids(users, files[0].as_written("user")), Ids(items, files[0].as_written("item")), {}, {}, layout
        )
        log.splits.update({name: log.encode(choices) for name, choices in splits.items()})
        users, items = map(np.concatenate, zip(*(rows.pairs() for rows in files), strict=True))
        pairs = log.encode((users, items))
        known_user, known_item = pairs != UNKNOWN
        log.splits["read"] = pairs[:, known_user & known_item & ~log.among(pairs, log.pairs(*splits))]
        strange = ~known_user & known_item
        for user, item in zip(users[strange.numpy()], pairs[1, strange].tolist(), strict=True):
            log.strangers.setdefault(user, []).append(item)
        return log

    @classmethod
    def load(cls, folder: Path) -> "Log":
        saved = upgraded_ids(read_json(folder / _IDS))
        splits = {name: pairs.long() for name, pairs in load_tensors(folder / _PAIRS)[0].items()}
        users, items = (Ids(saved[key], saved["written"][key]) for key in ("users", "items"))
        return cls(users, items, splits, saved["strangers"], saved["layout"])

    def save(self, folder: Path) -> None:
        written = {"users": self.users.written, "items": self.items.written}
        ids = {"users": self.users.names, "items": self.items.names, "written": written}
        write_json(folder / _IDS, ids | {"strangers": self.strangers, "layout": self.layout})
        save_tensors(folder / _PAIRS, {name: pairs.int() for name, pairs in self.splits.items()})

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.users), len(self.items)

    def encode(self, choices: Choices) -> Tensor:
        return torch.stack([self.users.encode(choices[0]), self.items.encode(choices[1])])

    def pairs(self, *splits: str) -> Tensor:
        """Those of the splits that exist, joined, without the pairs that have an unknown id."""
        pairs = torch.cat([self.splits[name] for name in splits if name in self.splits], 1)
        return pairs[:, (pairs != UNKNOWN).all(0)]

    def among(self, pairs: Tensor, others: Tensor) -> Tensor:
        """Which of `pairs` are in `others`."""
        stride = len(self.items) + 1  # so that no pair with an unknown id has a known pair's key
        return torch.isin(pairs[0] * stride + pairs[1], others[0] * stride + others[1])

    @cached_property
    def popularity(self) -> GMF:
        """A model whose score is the number of users who chose the item in training."""
        with torch.random.fork_rng([]), torch.no_grad():
            model = GMF(*self.shape, embed_dim=1, objective="bpr")
            model.head.weight.fill_(1)
            model.user_embedding.weight.fill_(1)
            model.item_embedding.weight[:, 0] = self.splits["train"][1].bincount()
        return model.eval()


class HeldOut:
    """ChoiceTable to rank, [2,N] in time order with no repeats, after the `earlier` splits of the log.

    The model cannot list an unknown item, so that is a miss. It has nothing to say of an unknown user or of
    a training pair, so those rows are left out.
    """

    def __init__(self, log: Log, rows: Tensor, earlier: Sequence[str], matching: Matching, seed: int) -> None:
        strangers, trained = rows[0] == UNKNOWN, log.among(rows, log.splits["train"])
        rows = rows[:, ~strangers & ~trained]
        self.size, self._cutoffs = rows.shape[1], matching.cutoffs
        rows = rows[:, rows[1] != UNKNOWN]
        self._misses = self.size - rows.shape[1]
        history = log.pairs(*earlier)
        history = history[:, ~log.among(history, rows)]
        previous = previous_items(torch.cat([history, rows], 1))[history.shape[1] :]
        sample = None if matching.sample == "all" else matching.sample
        self._ranking = Ranking(log.shape, history, rows[0], rows[1], previous, sample, seed)
        self.remarks = [
            remark.format(int(count))
            for count, remark in (
                (self._misses, "{:,} with an item that training never saw, counted as misses"),
                (strangers.sum(), "{:,} of users that training never saw, left out"),
                (trained.sum(), "{:,} that are training pairs, left out"),
            )
            if count
        ]

    def measure(self, model: MatchingModel) -> Metrics:
        ranks = self._ranking.ranks(model, max(self._cutoffs))
        return summarise(torch.cat([ranks, ranks.new_full((self._misses,), torch.inf)]), self._cutoffs)
