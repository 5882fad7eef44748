"""Fitting the features on the training rows."""

import math
from collections.abc import Mapping
from itertools import pairwise

from . import _kinds as kinds
from ._features import KINDS, Features
from ._infer import infer
from ._sql import Connection, number, row
from ._table import Table

_LIMIT = 8.0  # deviations
_MAX_RANGES = 64


def fit_columns(connection: Connection, table: Table, label: str, options: Features) -> list[kinds.Feature]:
    chosen, missing = _chosen(table, label, options), [str(mark) for mark in options.missing]
    crosses = {"*".join(map(table._name, cross)): list(map(table._name, cross)) for cross in options.crosses}
    hashed = {key if key in crosses else table._name(key): size for key, size in options.hashed.items()}
    marks = options.multi if isinstance(options.multi, Mapping) else {}
    separators = {table._name(key): mark for key, mark in marks.items()}
    features: list[kinds.Feature] = []
    for name in table.columns:
        kind = chosen.get(name) or ("categorical" if name in hashed else options.default)
        if name == label or kind == "ignore":
            continue
        connection.execute(
            f"""CREATE OR REPLACE TEMP TABLE counts AS
            SELECT *, {kinds.is_missing("cell", missing)} AS absent, if(absent, NULL, {number("cell")}) AS x
            FROM (SELECT {table._cell(name)} AS cell, count(*) AS n, min(i) AS i FROM rows GROUP BY cell)"""
        )
        kind = kind or infer(connection, table, name)
        if kind == "categorical":
            feature: kinds.Tokens = kinds.Categorical(name=name, buckets=hashed.pop(name, None))
            if not feature.buckets:
                counts = "SELECT coalesce(cell, '') AS token, n FROM counts"
                feature.vocabulary = _vocabulary(connection, counts, options.min_count)
            features.append(feature)
        elif kind == "multi":
            separator = separators.get(name, " " if name.endswith(":token_seq") else "|")
            feature = kinds.Multi(name=name, separator=separator, slots=1, buckets=hashed.pop(name, None))
            features.append(_fit_tokens(connection, table, feature, options))
        elif kind != "ignore":
            features.append(_fit_number(connection, table, name, kind, missing))

    fitted = {feature.name: feature for feature in features}
    for name, columns in crosses.items():
        if label in columns or any(isinstance(fitted.get(column), kinds.Multi) for column in columns):
            raise ValueError(f"features: the cross {name} must not take the label or a multi-valued column")
        numbers = [column for column in columns if isinstance(fitted.get(column), kinds.Number)]
        buckets = hashed.pop(name, None)
        feature = kinds.Cross(name=name, columns=columns, numbers=numbers, missing=missing, buckets=buckets)
        features.append(_fit_tokens(connection, table, feature, options))
    if hashed:
        raise ValueError(f"features: {next(iter(hashed))!r} is hashed, so it must be categorical or multi")
    return features


def fit_sparse(connection: Connection, table: Table, options: Features) -> list[kinds.Feature]:
    """libffm's own fields, or for libFM, fields that keep a row's entries apart so that they interact."""
    for key in (*KINDS, "crosses"):
        if getattr(options, key):
            raise ValueError(f"features: {key} names columns, and a {table.layout['format']} file has none")
    entries = "(SELECT unnest(range(len(c1))) AS position, unnest(c1, recursive := true) FROM rows)"
    by = "field"
    if table.layout["format"] == "libfm":
        places = f"SELECT min(position) = max(position) AS fixed FROM {entries} GROUP BY index"
        by = "index" if row(connection, f"SELECT bool_and(fixed) FROM ({places})") == (False,) else "position"
    if by == "index":
        ranges = _index_ranges(connection)
    else:
        ranges = connection.execute(f"SELECT DISTINCT {by}, {by} FROM {entries} ORDER BY 1").fetchall()
    names = [f"field_{first if by == 'field' else n}" for n, (first, _) in enumerate(ranges)]
    if strays := sorted(options.hashed.keys() - names):
        raise ValueError(
            f"features: there is no field {strays[0]!r} to hash. The fields are: {', '.join(names)}"
        )
    features: list[kinds.Feature] = []
    for name, (first, last) in zip(names, ranges, strict=True):
        buckets = options.hashed.get(name)
        feature = kinds.Sparse(name=name, by=by, first=first, last=last, scale=1.0, slots=1, buckets=buckets)
        features.append(_fit_tokens(connection, table, feature, options))
    return features


def _index_ranges(connection: Connection) -> list[tuple[int, int]]:
    """The fewest ranges of indices with no two entries of a row in one, merged down to _MAX_RANGES."""
    ends = connection.execute(
        """SELECT b, max(a) FROM (
            SELECT unnest(sorted[:-2]) AS a, unnest(sorted[2:]) AS b
            FROM (SELECT list_sort(list_transform(c1, lambda e: e.index)) AS sorted FROM rows))
        WHERE a < b GROUP BY b ORDER BY b"""
    ).fetchall()
    starts = [0]
    for index, neighbour in ends:
        if neighbour >= starts[-1]:
            starts.append(index)
    starts = starts[:: math.ceil(len(starts) / _MAX_RANGES)]
    return [(first, following - 1) for first, following in pairwise([*starts, 10**18])]


def _chosen(table: Table, label: str, options: Features) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for kind in KINDS:
        for name in map(table._name, getattr(options, kind)):
            if name == label:
                raise ValueError(f"features: {name!r} is the label, so it cannot be listed under {kind}")
            if chosen.setdefault(name, kind) != kind:
                raise ValueError(f"features: {name!r} is listed under both {chosen[name]} and {kind}")
    return chosen


def _vocabulary(connection: Connection, counts: str, min_count: int) -> list[str]:
    """The commonest first, so that the busy rows of an embedding table lie together."""
    query = f"SELECT token FROM ({counts}) WHERE n >= $1 ORDER BY n DESC, token"
    return connection.execute(query, [min_count]).fetchnumpy()["token"].tolist()


def _fit_tokens(
    connection: Connection, table: Table, feature: kinds.Tokens, options: Features
) -> kinds.Tokens:
    connection.execute(
        f"""CREATE OR REPLACE TEMP TABLE counts AS
        SELECT token, count_if(slot < $1) AS n, max(slot) AS slot, max(abs(value)) AS value
        FROM ({feature.entries(table, "rows")}) GROUP BY token""",
        [options.max_slots],
    )
    slot, largest = row(connection, "SELECT max(slot), max(value) FROM counts")
    if isinstance(feature, kinds.Bag):
        feature.slots = min(slot + 1, options.max_slots)
    if isinstance(feature, kinds.Sparse):
        feature.scale = max(1.0, largest)
    if not feature.buckets:
        feature.vocabulary = _vocabulary(connection, "FROM counts", options.min_count)
    return feature


def not_a_number(table: Table, name: str, index: int, cell: str) -> ValueError:
    advice = "mend it, list it under missing, or train with the column as categorical"
    return table._error(index, f"{cell!r} in column {name!r} is not a finite number: {advice}")


def _fit_number(
    connection: Connection, table: Table, name: str, kind: str, missing: list[str]
) -> kinds.Number:
    index, cell = row(
        connection, "SELECT min(i), arg_min(cell, i) FROM counts WHERE x IS NULL AND NOT absent"
    )
    if index is not None:
        raise not_a_number(table, name, index, cell)
    if kind == "bucketed":
        bucket = "floor(2 * ln(x))::INTEGER"
        low, high = row(connection, f"SELECT min({bucket}), max({bucket}) FROM counts WHERE x > 0")
        return kinds.Bucketed(name=name, missing=missing, low=low or 0, high=high or 0)
    # Sums in sorted order come out the same with any number of threads.
    weighted = "SELECT sum(n * {} ORDER BY x, n) / sum(n) FROM counts WHERE NOT absent"
    mean = row(connection, weighted.format("x"))[0] or 0.0
    variance = row(connection, weighted.format("pow(x - $1, 2)"), mean)[0] or 0.0
    if not math.isfinite(variance):
        raise ValueError(f"{table._origin.name}: column {name!r} is too large to scale: make it bucketed")
    gaps, constant = row(connection, "SELECT bool_or(absent), min(x) = max(x) FROM counts")
    deviation = 1.0 if constant or not variance else math.sqrt(variance)
    make = kinds.Dense if kind == "dense" else kinds.Numeric
    gaps = gaps and kind != "dense"
    return make(name=name, missing=missing, mean=mean, deviation=deviation, limit=_LIMIT, gaps=gaps)
