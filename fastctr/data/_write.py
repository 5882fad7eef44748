"""Encoding a table to disk, a stretch of rows at a time."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ._encoded import DTYPES, INDEX
from ._fit import not_a_number
from ._kinds import Bag, Dense, Feature, Tokens
from ._label import Label
from ._sql import Connection, row
from ._table import Table

_log = logging.getLogger("fastctr.data")


def write(table: Table, folder: Path, features: Sequence[Feature], label: Label | None) -> None:
    """A file of raw rows for each array, and then the index."""
    with table._connect() as connection, ExitStack() as stack:
        coder = _Coder(connection, table, features, label)
        folder.mkdir(parents=True, exist_ok=True)
        for name in (INDEX, *(f"{name}.bin" for name in DTYPES)):
            (folder / name).unlink(missing_ok=True)  # truncating a file would break a mapping of it
        files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in coder.widths}
        for start, kept in table._chunks(connection):
            for name, array in coder.arrays(start, kept).items():
                files[name].write(np.ascontiguousarray(array.T).data)
    for name, count in (+coder.dropped).items():
        _log.warning(f"{table._origin.name}: {count:,} values of {name!r} did not fit in its slots")
    index = {"rows": len(table), "widths": coder.widths, "unknown": +coder.unknown}
    (folder / INDEX).write_text(json.dumps(index), encoding="utf-8")


class _Coder:
    def __init__(
        self, connection: Connection, table: Table, features: Sequence[Feature], label: Label | None
    ) -> None:
        self.connection, self.table, self.features, self.label = connection, table, features, label
        self.unknown: Counter[str] = Counter()
        self.dropped: Counter[str] = Counter()
        embedded = [feature for feature in features if not isinstance(feature, Dense)]
        slots = sum(feature.width for feature in embedded)
        widths = {
            "ids": slots,
            "values": slots if any(feature.weighted for feature in embedded) else 0,
            "dense": len(features) - len(embedded),
            "labels": 1 if label else 0,
        }
        self.widths = {name: width for name, width in widths.items() if width}
        self.queries = [self._query(feature, f"vocabulary{n}") for n, feature in enumerate(features)]
        if label:
            label.check(connection, table)

    def arrays(self, start: int, kept: np.ndarray) -> dict[str, np.ndarray]:
        """[width, rows] each, so that a feature writes to one stretch of memory."""
        places = kept.cumsum() - 1  # a join gives its rows in any order
        arrays = {name: np.zeros((width, kept.sum()), DTYPES[name]) for name, width in self.widths.items()}
        first = dense = taken = 0
        for feature, query in zip(self.features, self.queries, strict=True):
            found = self.connection.execute(query).fetchnumpy()
            taken += len(found["i"])
            found = self._checked(feature, found)
            at = places[found["i"] - start]
            if isinstance(feature, Dense):
                arrays["dense"][dense, at] = found["value"]
                dense += 1
                continue
            arrays["ids"][first + found["slot"], at] = found["id"]
            if "values" in arrays:
                arrays["values"][first + found["slot"], at] = found["value"]
            first += feature.width
        if self.table._sparse:
            self.unknown["new fields"] += row(self.connection, "SELECT sum(len(c1)) FROM chunk")[0] - taken
        if self.label:
            query = f"SELECT i, ({self.label.value(self.table)})::FLOAT AS y FROM chunk"
            found = self.connection.execute(query).fetchnumpy()
            arrays["labels"][0, places[found["i"] - start]] = found["y"]
        return arrays

    def _checked(self, feature: Feature, found: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The entries that have a slot."""
        if (unread := np.ma.getmaskarray(found["id"])).any():
            index, column = int(found["i"][unread].min()), self.table._cell(feature.name)
            (cell,) = row(self.connection, f"SELECT {column} FROM chunk WHERE i = {index}")
            raise not_a_number(self.table, feature.name, index, cell)
        if isinstance(feature, Bag):
            fits = found["slot"] < feature.slots
            self.dropped[feature.name] += int((~fits).sum())
            found = {key: entries[fits] for key, entries in found.items()}
        if isinstance(feature, Tokens) and not feature.buckets:
            self.unknown[feature.name] += int((found["id"] == 0).sum())
        return found

    def _query(self, feature: Feature, vocabulary: str) -> str:
        """The feature's (i, slot, id, value) in the table `chunk`."""
        source, id = f"({feature.entries(self.table, 'chunk')})", "id"
        if isinstance(feature, Tokens) and feature.buckets:
            id = f"('0x' || left(md5(token), 15))::BIGINT % {feature.buckets:d}"
        elif isinstance(feature, Tokens):
            # One JSON string crosses into DuckDB much faster than a list of strings.
            self.connection.execute(
                f"""CREATE TEMP TABLE {vocabulary} AS
                SELECT unnest(tokens) AS token, unnest(range(1, len(tokens) + 1)) AS id
                FROM (SELECT from_json($1, '["VARCHAR"]') AS tokens)""",
                [json.dumps(feature.vocabulary)],
            )
            source, id = f"{source} LEFT JOIN {vocabulary} USING (token)", "coalesce(id, 0)"
        return f"SELECT i, slot::INTEGER AS slot, ({id})::INTEGER AS id, value::FLOAT AS value FROM {source}"
