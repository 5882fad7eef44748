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
    embedded = [feature for feature in features if not isinstance(feature, Dense)]
    slots = sum(feature.width for feature in embedded)
    widths = {
        "ids": slots,
        "values": slots * any(feature.weighted for feature in embedded),
        "dense": len(features) - len(embedded),
        "labels": int(label is not None),
    }
    widths = {name: width for name, width in widths.items() if width}
    unknown: Counter[str] = Counter()
    dropped: Counter[str] = Counter()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / INDEX).unlink(missing_ok=True)
    with table._connect() as connection, ExitStack() as stack:
        if label:
            label.check(connection, table)
        queries = [_query(connection, table, feature, f"vocabulary{n}") for n, feature in enumerate(features)]
        files = {}
        for name in widths:
            (folder / f"{name}.bin").unlink(missing_ok=True)  # truncating it would break a mapping of it
            files[name] = stack.enter_context((folder / f"{name}.bin").open("wb"))
        for start, kept in table._chunks():
            places = kept.cumsum() - 1  # a join gives its rows in any order
            rows = f"(FROM rows WHERE i >= {start} AND i < {start + len(kept)})"
            connection.execute(f"CREATE OR REPLACE VIEW chunk AS {rows}")
            # Transposed, so that a feature writes within its own rows of these.
            arrays = {name: np.zeros((width, places[-1] + 1), DTYPES[name]) for name, width in widths.items()}
            first = dense = 0
            for feature, query in zip(features, queries, strict=True):
                found = connection.execute(query).fetchnumpy()
                if (unread := np.ma.getmaskarray(found["id"])).any():
                    index = int(found["i"][unread].min())
                    (cell,) = row(
                        connection, f"SELECT {table._cell(feature.name)} FROM rows WHERE i = {index}"
                    )
                    raise not_a_number(table, feature.name, index, cell)
                if isinstance(feature, Bag):
                    fits = found["slot"] < feature.slots
                    dropped[feature.name] += int((~fits).sum())
                    found = {key: column[fits] for key, column in found.items()}
                if isinstance(feature, Tokens) and not feature.buckets:
                    unknown[feature.name] += int((found["id"] == 0).sum())
                at = places[found["i"] - start]
                if isinstance(feature, Dense):
                    arrays["dense"][dense, at] = found["value"]
                    dense += 1
                    continue
                arrays["ids"][first + found["slot"], at] = found["id"]
                if "values" in arrays:
                    arrays["values"][first + found["slot"], at] = found["value"]
                first += feature.width
            if label:
                found = connection.execute(
                    f"SELECT i, ({label.value(table)})::FLOAT AS y FROM chunk"
                ).fetchnumpy()
                arrays["labels"][0, places[found["i"] - start]] = found["y"]
            for name, array in arrays.items():
                files[name].write(np.ascontiguousarray(array.T).data)
    for name, count in (+dropped).items():
        _log.warning(f"{table._origin.name}: {count:,} values of {name!r} did not fit in its slots")
    index_file = {"rows": len(table), "widths": widths, "unknown": +unknown}
    (folder / INDEX).write_text(json.dumps(index_file), encoding="utf-8")


def _query(connection: Connection, table: Table, feature: Feature, vocabulary: str) -> str:
    """The feature's (i, slot, id, value) in the view `chunk`."""
    source, id = f"({feature.entries(table, 'chunk')})", "id"
    if isinstance(feature, Tokens) and feature.buckets:
        id = f"('0x' || left(md5(token), 15))::BIGINT % {feature.buckets:d}"
    elif isinstance(feature, Tokens):
        # One JSON string crosses into DuckDB much faster than a list of strings.
        connection.execute(
            f"""CREATE TEMP TABLE {vocabulary} AS
            SELECT unnest(tokens) AS token, unnest(range(1, len(tokens) + 1)) AS id
            FROM (SELECT from_json($1, '["VARCHAR"]') AS tokens)""",
            [json.dumps(feature.vocabulary)],
        )
        source, id = f"{source} LEFT JOIN {vocabulary} USING (token)", "coalesce(id, 0)"
    return f"SELECT i, slot::INTEGER AS slot, ({id})::INTEGER AS id, value::FLOAT AS value FROM {source}"
