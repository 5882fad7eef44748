"""The entries of libFM and libffm rows, as fields."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...models._field import Field
from .._arrow import TEXT, as_numpy
from .._features import Features
from .._table import Counts, Rows, Table
from .base import Block, Feature
from .tokens import Bag, places_within

_RANGES = 64  # of libFM's indices, unless the rows are too long for so few
_STRETCH = 1 << 15  # entries that are sorted at a time, so that they stay in the cache
_LINEAR = 4.0  # times its index's scale, past which a value grows as its logarithm


class Entries(NamedTuple):
    """`value` is None if all are 1, as they mostly are. Those of one range have no `field`."""

    row: np.ndarray
    field: np.ndarray | None
    number: np.ndarray  # the index
    value: np.ndarray | None

    @classmethod
    def of(cls, rows: Rows) -> "Entries":
        lists = rows.stored("features")
        row = np.arange(len(rows), dtype=np.int32).repeat(as_numpy(lists.value_lengths()))
        field, number, value = map(as_numpy, lists.flatten().flatten())
        return cls(row, field, number, None if (value == 1).all() else value)


class Tally(NamedTuple):
    """What some rows hold in one field: its indices, the `_sums` of their values, and the most in one row."""

    counts: Counts
    log_sums: list[np.ndarray]
    longest: int


@dataclass(kw_only=True)
class Range(Bag):
    """One field: the entries whose key is from `first` to `last`. The token is the index.

    A value is divided by its id's scale, from `scales`, and an unknown index has none, so it gives its sign.
    With a spread, it is then less 1 and over that. In format 1, all have the one `scale`.
    """

    first: int
    last: int
    scale: float | None = None
    scales: list[list[float]] = field(default_factory=list)  # ids, and their scales and spreads

    def encode_entries(self, entries: Entries, count: int) -> Block:
        distinct = pa.array(entries.number).dictionary_encode()
        ids = self.ids(distinct.dictionary.cast(TEXT))[as_numpy(distinct.indices)]
        if entries.value is None and not self.scale and not any(self.scales):
            values = np.ones(len(ids), np.float32)
        else:
            values = self._scaled(ids, np.ones(len(ids)) if entries.value is None else entries.value)
        fitting = ids if _one_each(entries.row) else ids[places_within(entries.row) < self.slots]
        unknown, dropped = self.unknown(fitting), {self.name: len(ids) - len(fitting)}
        ids, values = self.spread(entries.row, count, ids, values)
        return Block(ids, values, unknown=unknown, dropped=dropped)

    def learn_scales(self, tally: Tally, rows: int, first_id: int = 0) -> None:
        """For the ids from `first_id` on. They are geometric means, which a few huge values hardly move."""
        ids, places = np.unique(self.ids(tally.counts.texts), return_inverse=True)
        nonzero, signs, logs, squares = (np.bincount(places, each) for each in tally.log_sums)
        means = logs / nonzero.clip(min=1)
        spreads = np.sqrt((squares / nonzero.clip(min=1) - means**2).clip(min=0))
        # A year, say, is always there and near its mean, so only its distance from that tells anything.
        spreads *= (np.abs(signs) >= 0.99 * rows) & (spreads > 1e-6) & (spreads < 0.25)
        unusual = ((means != 0) | (spreads != 0)) & (ids >= first_id)
        learned = zip(self.scales or [[], [], []], (ids, np.exp(means), spreads), strict=True)
        self.scales = [known + column[unusual].tolist() for known, column in learned]

    def _scaled(self, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        if self.scale:
            return values / self.scale
        scales, spreads = self._scales[:, ids]
        sizes = np.abs(values) / scales
        x = np.sign(values) * np.divide(sizes - 1, spreads, out=sizes, where=spreads > 0)
        x = x.clip(-_LINEAR, _LINEAR) + np.sign(x) * np.log(np.abs(x / _LINEAR).clip(min=1))
        return x if self.buckets else np.where(ids == 0, np.sign(values), x)

    @cached_property
    def _scales(self) -> np.ndarray:
        scales = np.stack([np.ones(self.field_size), np.zeros(self.field_size)])
        scales[:, np.array(self.scales[0], np.intp)] = self.scales[1:]
        return scales


@dataclass(kw_only=True)
class Sparse(Feature):
    """Each entry goes to the range that holds its key.

    `by` names the key: its "field", its "index", or its "position" in the row. With "vocabulary", it is the
    position that the index had in training, and for an unknown index, the one that it has.
    """

    kind = "sparse"
    by: str
    ranges: list[Range]

    @classmethod
    def fit_table(cls, table: Table, options: Features) -> "Sparse":
        """With libffm's own fields. libFM gets fields that keep a row's entries apart, to interact."""
        by, spans = (
            _field_spans(table) if table.layout["format"] == "libffm" else _index_spans(table, options)
        )
        names = [f"field_{first if by == 'field' else n}" for n, (first, _) in enumerate(spans)]
        if strays := sorted(options.hashed.keys() - names):
            raise ValueError(
                f"features: there is no field {strays[0]!r} to hash. The fields are: {', '.join(names)}"
            )
        most = options.max_slots
        ranges = [
            Range(
                name=name,
                first=first,
                last=last,
                slots=most,
                max_slots=most,
                buckets=options.hashed.get(name),
            )
            for name, (first, last) in zip(names, spans, strict=True)
        ]
        feature = cls(name="features", by=by.replace("vocabulary", "position"), ranges=ranges)
        for part, tally in zip(ranges, feature._tallies(table), strict=True):
            part.learn(tally.counts, options.min_count)
            part.learn_scales(tally, len(table))
            part.slots = 1 if tally.longest == 1 else min(most, 2 * tally.longest)
        return dataclasses.replace(feature, by=by)

    def grown(self, table: Table, min_count: int) -> "Sparse":
        ranges = []
        for part, tally in zip(self.ranges, self._tallies(table), strict=True):
            grown = part if part.buckets else part.grown_by(tally.counts, min_count)
            if grown.field_size > part.field_size and not part.scale:
                grown.learn_scales(tally, len(table), first_id=part.field_size)
            if tally.longest > part.slots:
                grown = grown.with_room_for(2 * tally.longest)
            ranges.append(grown)
        return dataclasses.replace(self, ranges=ranges)

    @classmethod
    def restore(cls, saved: dict[str, Any]) -> "Sparse":
        return cls(name=saved["name"], by=saved["by"], ranges=[Range(**part) for part in saved["ranges"]])

    def encode(self, rows: Rows) -> Block:
        entries = Entries.of(rows)
        blocks, unknown, dropped = [], Counter({"new fields": len(entries.row)}), Counter[str]()
        for part, own in zip(self.ranges, self._divided(entries), strict=True):
            blocks.append(part.encode_entries(own, len(rows)))
            unknown.update({**blocks[-1].unknown, "new fields": -len(own.row)})
            dropped.update(blocks[-1].dropped)
        ids, values = (
            np.vstack([getattr(block, name).T for block in blocks]).T for name in ("ids", "values")
        )
        return Block(ids, values, unknown=unknown, dropped=dropped)

    def sized_for(self, tables: Sequence[Table]) -> "Sparse":
        longest = np.ones(len(self.ranges), int)
        for rows in (rows for table in tables for rows in table._rows()):
            entries = Entries.of(rows)
            owners = self._owners(entries)
            if (
                (owners[1:] <= owners[:-1]) & (entries.row[1:] == entries.row[:-1])
            ).any():  # a range may repeat
                longest = np.maximum(longest, [_longest(own.row) for own in self._divided(entries)])
        resized = [part.with_room_for(int(n)) for part, n in zip(self.ranges, longest, strict=True)]
        return dataclasses.replace(self, ranges=resized)

    def fields(self) -> list[Field]:
        return [part.fields()[0] for part in self.ranges]

    def weighted(self) -> bool:
        return True

    def vocabulary_slots(self) -> list[int]:
        return np.flatnonzero([not part.buckets for part in self.ranges for _ in range(part.slots)]).tolist()

    def summary(self) -> str:
        ids = sum(part.field_size for part in self.ranges)
        return f"{len(self.ranges):,} fields by {self.by}, {ids:,} ids"

    def _tallies(self, table: Table) -> Iterator[Tally]:
        """One for each range."""
        sums: list[list[tuple[np.ndarray, ...]]] = [[] for _ in self.ranges]
        longest = [1] * len(self.ranges)
        for rows in table._rows():
            for n, own in enumerate(self._divided(Entries.of(rows))):
                sums[n].append(_sums(own))
                longest[n] = max(longest[n], _longest(own.row))
        for own_sums, length in zip(sums, longest, strict=True):
            indices, counts, *log_sums = _summed(*map(np.concatenate, zip(*own_sums, strict=True)))
            yield Tally(Counts(pa.array(indices).cast(TEXT), counts), log_sums, length)

    def _divided(self, entries: Entries) -> Iterator[Entries]:
        """For each range, its own."""
        owners, step = self._owners(entries), max(_STRETCH, 500 * len(self.ranges))
        columns = [entries.row, entries.number, *([] if entries.value is None else [entries.value])]
        pieces: list[list[list[np.ndarray]]] = [[[] for _ in columns] for _ in self.ranges]
        for start in range(0, len(owners) + 1, step):
            order = owners[start : start + step].argsort(kind="stable")  # short keys sort by radix
            stops = np.bincount(owners[start : start + step], minlength=len(self.ranges)).cumsum().tolist()
            for n, column in enumerate(columns):
                in_order = column[start : start + step].take(order)
                for own, first, stop in zip(pieces, [0, *stops], stops, strict=False):
                    own[n].append(in_order[first:stop])
        for own in pieces:
            row, number, *value = map(np.concatenate, own)
            yield Entries(row, None, number, value[0] if value else None)

    def _owners(self, entries: Entries) -> np.ndarray:
        """The number of each entry's range, or one past the last if it has none."""
        keys = {"field": entries.field, "index": entries.number}.get(self.by)
        keys = places_within(entries.row) if keys is None else keys
        if self.by == "vocabulary":
            indices, positions = self._positions
            found = np.searchsorted(indices, entries.number)
            keys = np.where(indices[found] == entries.number, positions[found], keys)
        firsts, lasts = np.array([(part.first, part.last) for part in self.ranges]).T
        few = lasts[-1] < _STRETCH  # then each possible key is looked up once
        sought = np.arange(lasts[-1] + 2) if few else keys
        owners = np.searchsorted(firsts, sought, "right") - 1
        owners = np.where((owners >= 0) & (sought <= lasts[owners]), owners, len(firsts))
        owners = owners.astype(np.min_scalar_type(len(firsts)))
        return owners.take(keys, mode="clip") if few else owners

    @cached_property
    def _positions(self) -> tuple[np.ndarray, np.ndarray]:
        """The known indices, in order and then one past any, and the position of each."""
        known = sorted(
            (int(token), part.first) for part in self.ranges for token in part.vocabulary + part.added
        )
        indices, positions = np.array([*known, (10**18, 0)]).T
        return indices, positions


def _one_each(rows: np.ndarray) -> bool:
    return bool((rows[1:] > rows[:-1]).all())


def _longest(rows: np.ndarray) -> int:
    return 1 if _one_each(rows) else int(np.bincount(rows).max())


def _sums(entries: Entries) -> tuple[np.ndarray, ...]:
    """Each index, its count, and over its values the count of nonzeros and sums of signs, logs and logs²."""
    if (values := entries.value) is None:
        indices, counts = map(as_numpy, pa.array(entries.number).value_counts().flatten())
        return indices, counts, counts, counts, *np.zeros((2, len(counts)))
    logs = np.log(np.where(values, np.abs(values), 1))
    return _summed(entries.number, np.ones(len(values)), values != 0, np.sign(values), logs, logs**2)


def _summed(keys: np.ndarray, *columns: np.ndarray) -> tuple[np.ndarray, ...]:
    distinct = pa.array(keys).dictionary_encode()
    return as_numpy(distinct.dictionary), *(np.bincount(as_numpy(distinct.indices), x) for x in columns)


def _field_spans(table: Table) -> tuple[str, list[tuple[int, int]]]:
    fields = sorted(
        {n for rows in table._rows() for n in pa.array(Entries.of(rows).field).unique().to_pylist()}
    )
    return "field", [(n, n) for n in fields or [0]]


def _index_spans(table: Table, options: Features) -> tuple[str, list[tuple[int, int]]]:
    """The fewest ranges of indices with no two entries of a row in one, merged if they are many."""
    names, longest, parts = ["index", "before", "first", "last", "count"], 1, []
    folds = [("before", "max"), ("first", "min"), ("last", "max"), ("count", "sum")]

    def by_index(columns: pa.Table) -> pa.Table:
        grouped = columns.group_by("index").aggregate(folds)
        return grouped.select(["index", *(f"{name}_{fold}" for name, fold in folds)]).rename_columns(names)

    for rows in table._rows():
        entries = Entries.of(rows)
        places = places_within(entries.row)
        in_order = ((np.diff(entries.number) >= 0) | (places[1:] == 0)).all()
        order = slice(None) if in_order else np.lexsort((entries.number, entries.row))
        indices = entries.number[order]
        before = np.where((places > 0) & (np.roll(indices, 1) < indices), np.roll(indices, 1), -1)
        parts.append(
            by_index(pa.table([indices, before, places[order], places[order], np.ones_like(places)], names))
        )
        longest = max(longest, int(places.max(initial=0)) + 1)
    indices, before, first, last, counts = map(
        np.array, by_index(pa.concat_tables(parts)).sort_by("index").columns
    )

    cuts, start = [0], 0
    for n, (index, neighbour) in enumerate(zip(indices.tolist(), before.tolist(), strict=True)):
        if neighbour >= start:
            cuts.append(n)
            start = index
    most = max(_RANGES, math.ceil(2 * longest / options.max_slots))
    # Indices that were dealt out as they came have no ranges, but each keeps its position.
    if longest < len(cuts) and longest <= most and (first == last).all() and not options.hashed:
        return "vocabulary", [(n, n) for n in range(longest)]
    if len(cuts) > most:  # into ranges with as many entries each
        shares = (counts.cumsum() - counts)[cuts] * most // counts.sum()
        cuts = np.array(cuts)[np.unique(shares, return_index=True)[1]].tolist()
    starts = [0, *indices[cuts[1:]].tolist(), 10**18]
    return "index", [(starts[n], starts[n + 1] - 1) for n in range(len(cuts))]
