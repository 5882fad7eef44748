"""A trained matching model, on users and items as text."""

import logging
from collections.abc import Iterable
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....data import Table, read
from ....data._cells import canonical_texts
from ....data._format_1 import spelling_of
from ....models.matching import Interactions
from ....models.matching._base import MatchingModel
from ..._engine.config import Config
from ..._engine.trained import Trained
from ..._engine.types import Metrics, Names, Recommendation, Source
from .choices import ChoiceTable
from .log import UNKNOWN, HeldOut, Log, without_repeats
from .ranking import context, score
from .settings import Matching

_log = logging.getLogger("fastctr")


class Recommender(Trained):
    _family = "matching"

    def __init__(self, model: MatchingModel, log: Log, config: Config) -> None:
        self.model, self._log, self._config = model, log, config
        self._users, self._items = log.users.as_written(), log.items.as_written()

    @property
    def users(self) -> list[str]:
        return self._users

    @property
    def items(self) -> list[str]:
        return self._items

    def evaluate(
        self, data: Source, *, weight: str | None = None, group: str | None = None, **reading: Any
    ) -> Metrics:
        if weight is not None or group is not None:
            raise self._lacks("a weight or a group", "CTR")
        choices = without_repeats(self._choices(self._read(data, reading)).chosen(needs_time=False))
        matching, seed = Matching.of(self._config), self._config.training.seed
        rows = HeldOut(self._log, self._log.encode(choices), ["train", "valid"], matching, seed)
        if rows.remarks:
            _log.warning(f"of {len(choices[0]):,} pairs: {'; '.join(rows.remarks)}")
        return rows.measure(self.model)

    def _predict(self, table: Table) -> np.ndarray:
        pairs = self._log.encode(self._choices(table).pairs())
        known = (pairs != UNKNOWN).all(0)
        if not known.all():
            strangers, novelties = (pairs == UNKNOWN).sum(1).tolist()
            _log.warning(
                f"{int((~known).sum()):,} of {len(known):,} rows get the score nan: training never saw the "
                f"user of {strangers:,} and the item of {novelties:,}"
            )
        scores = torch.full(known.shape, torch.nan)
        users, items = pairs[:, known]
        scores[known] = score(self.model, users, items[:, None], self._latest[users])[:, 0]
        return scores.numpy()

    def recommend(
        self,
        users: Names | None = None,
        k: int = 10,
        *,
        previous: Names | None = None,
        include_seen: bool = False,
    ) -> list[Recommendation]:
        if not isinstance(k, Integral) or k < 1:
            raise ValueError(f"k must be an integer of at least 1, got {k!r}")
        k, names = min(k, len(self.items)), self.users if users is None else _texts("users", users)
        keys = self._log.users.names if users is None else self._in_one_spelling(names)
        ids = self._log.users.encode(keys)
        known = ids != UNKNOWN
        last = torch.where(known, self._latest[ids], UNKNOWN)
        given = self._previous(previous, len(names))
        last = torch.where(given != UNKNOWN, given, last)
        cold, popular = ~known & (last != UNKNOWN), last == UNKNOWN

        # More than k, since `previous` and the items of a user that the model lacks may have to be taken out.
        strangers = {} if include_seen else self._log.strangers
        rated = {row: strangers[name] for row, name in enumerate(keys) if name in strangers}
        width = k + 1 + max(map(len, rated.values()), default=0)
        scores, items = torch.full((len(ids), width), torch.nan), torch.full((len(ids), width), UNKNOWN)
        seen = None if include_seen else self._seen
        scores[known], items[known] = self._best(ids[known], last[known], width, seen)
        if cold.any():
            scores[cold], items[cold] = self._best(None, last[cold], width, None)
        if popular.any():
            items[popular] = self._log.popularity.recommend(ids.new_zeros(1), width)[1]
            _log.warning(
                f"training never saw {int(popular.sum()):,} of {len(ids):,} users, such as "
                f"{names[int(popular.int().argmax())]!r}: they get the most popular items, with the score nan"
            )
        kept = (items != UNKNOWN) & ((items != given[:, None]) | include_seen)
        for row, own in rated.items():
            kept[row] &= ~torch.isin(items[row], torch.tensor(own))
        kept &= kept.cumsum(1) <= k
        return [
            Recommendation(name, [self.items[n] for n in row[keep].tolist()], values[keep].tolist())
            for name, row, values, keep in zip(
                names, items.numpy(), scores.numpy(), kept.numpy(), strict=True
            )
        ]

    def _describe(self) -> str:
        return f"{len(self.users):,} users and {len(self.items):,} items"

    def _read(self, data: Source, reading: dict[str, Any]) -> Table:
        return read(data, **self._config.data.reading_like(self._log.layout) | reading)

    def _choices(self, table: Table) -> ChoiceTable:
        return ChoiceTable(table, self._config, self._log.layout)

    def _users_in(self, table: Table) -> list[str]:
        return list(self._choices(table).as_written("user").values())

    def _in_one_spelling(self, names: list[str]) -> list[str]:
        return canonical_texts(names, spelling_of(self._log.layout))

    def _previous(self, previous: Names | None, count: int) -> Tensor:
        if previous is None:
            return torch.full((count,), UNKNOWN)
        if not self.model._takes_previous:
            raise ValueError(f"only TransRec takes a previous item, and this is {type(self.model).__name__}")
        ids = self._log.items.encode(self._in_one_spelling(_texts("previous", previous)))
        if len(ids) != count:
            raise ValueError(f"previous needs an item for each of the {count:,} users, got {len(ids):,}")
        if unknown := int((ids == UNKNOWN).sum()):
            _log.warning(f"training never saw {unknown:,} of the previous items: they are ignored")
        return ids

    def _best(
        self, users: Tensor | None, previous: Tensor, k: int, seen: Interactions | None
    ) -> tuple[Tensor, Tensor]:
        device = self.model.item_embedding.weight.device
        users = None if users is None else users.to(device)
        scores, items = self.model.recommend(users, k, seen=seen, **context(self.model, previous.to(device)))
        return scores.cpu(), items.cpu()

    @cached_property
    def _seen(self) -> Interactions:
        return Interactions(*self._log.shape, *self._log.pairs(*self._log.splits))

    @cached_property
    def _latest(self) -> Tensor:
        """Each user's last known item."""
        users, items = self._log.pairs("train", "valid", "test")
        places = users.new_zeros(len(self.users)).scatter_reduce(0, users, torch.arange(len(users)), "amax")
        return items[places]

    def _example(self, rows: int) -> dict[str, Tensor]:
        users, items = self._log.shape
        ids = {"users": torch.randint(users, (rows,)), "items": torch.randint(items, (rows,))}
        return ids | context(self.model, torch.randint(items, (rows,)))


def _texts(argument: str, names: Names) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str | bytes) else [names]
    for name in listed:
        if not isinstance(name, str | Integral):
            raise TypeError(f"{argument} must be text or integers, got {type(name).__name__}")
    return [str(name) for name in listed]
