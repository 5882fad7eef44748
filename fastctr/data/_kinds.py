"""The fitted features. Their attributes are the saved format, and their SQL is what it means."""

from dataclasses import dataclass, field
from typing import ClassVar

from ._sql import JOINT, NOT_A_NUMBER, cleaned, number, text
from ._table import Table


def cell(table: Table, column: str) -> str:
    return table._cell(table._exactly(column))


def is_missing(cell: str, missing: list[str]) -> str:
    """In a column of numbers."""
    tests = [f"{cell} IS NULL", f"lower({cell}) IN ({', '.join(map(text, NOT_A_NUMBER))})"]
    for mark in map(text, missing):
        tests.append(
            f"{cell} = {mark} OR coalesce(TRY_CAST({cell} AS DOUBLE) = TRY_CAST({mark} AS DOUBLE), false)"
        )
    return f"({' OR '.join(tests)})"


def _double(value: float) -> str:
    return f"'{value!r}'::DOUBLE"


@dataclass(kw_only=True)
class Feature:
    kind: ClassVar[str]
    weighted: ClassVar[bool] = False  # whether it needs `values`
    name: str

    @property
    def size(self) -> int:
        raise NotImplementedError

    @property
    def width(self) -> int:
        """Its slots."""
        return 1

    def entries(self, table: Table, rows: str) -> str:
        """A query over `rows` for (i, slot, id, value). `Tokens` give a token in place of the id."""
        raise NotImplementedError

    def summary(self) -> str:
        raise NotImplementedError


@dataclass(kw_only=True)
class Number(Feature):
    """The id is NULL where a cell is neither a number nor missing."""

    missing: list[str]

    def _numbers(self, table: Table, rows: str, id: str, value: str) -> str:
        c = cell(table, self.name)
        absent = is_missing(c, self.missing)
        given = f"CASE WHEN NOT {absent} THEN {number(c)} END" if self.missing else number(c)
        return f"""SELECT i, 0 AS slot, {value} AS value,
                CASE WHEN x IS NOT NULL OR {absent} THEN {id} END AS id
            FROM (SELECT i, {c}, {given} AS x FROM {rows})"""


@dataclass(kw_only=True)
class Numeric(Number):
    """Id 0, times (x - mean) / deviation within +-limit. Missing is id 1 if `gaps`, or else the mean."""

    kind = "numeric"
    weighted = True
    mean: float
    deviation: float
    limit: float
    gaps: bool

    @property
    def size(self) -> int:
        return 1 + self.gaps

    def entries(self, table: Table, rows: str) -> str:
        scaled = f"(x - {_double(self.mean)}) / {_double(self.deviation)}"
        clipped = f"greatest({_double(-self.limit)}, least({_double(self.limit)}, {scaled}))"
        value = f"CASE WHEN x IS NULL THEN {int(self.gaps)} ELSE {clipped} END"
        return self._numbers(table, rows, "(x IS NULL)::INTEGER" if self.gaps else "0", value)

    def summary(self) -> str:
        return f"mean {self.mean:.4g}, deviation {self.deviation:.4g}" + ", some missing" * self.gaps


@dataclass(kw_only=True)
class Dense(Numeric):
    """The same value, in `dense`."""

    kind = "dense"
    weighted = False


@dataclass(kw_only=True)
class Bucketed(Number):
    """Ids 0, 1 and 2 are missing, negative and zero. Then comes floor(2 ln x), held from `low` to `high`."""

    kind = "bucketed"
    low: int
    high: int

    @property
    def size(self) -> int:
        return 4 + self.high - self.low

    def entries(self, table: Table, rows: str) -> str:
        bucket = f"greatest({self.low:d}, least({self.high:d}, floor(2 * ln(x))::INTEGER)) - ({self.low:d})"
        id = f"CASE WHEN x IS NULL THEN 0 WHEN x < 0 THEN 1 WHEN x = 0 THEN 2 ELSE 3 + {bucket} END"
        return self._numbers(table, rows, id, "1")

    def summary(self) -> str:
        return f"{self.size} ids"


@dataclass(kw_only=True)
class Tokens(Feature):
    """A token's id is 1 + its place in `vocabulary`, or 0 if it has none.

    With `buckets`, it is the first 15 hexadecimal digits of the MD5 of the token's UTF-8, modulo that.
    """

    buckets: int | None = None
    vocabulary: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.buckets or 1 + len(self.vocabulary)

    def summary(self) -> str:
        ids = f"hashed into {self.size:,} ids" if self.buckets else f"{self.size:,} ids"
        return ids + f", {self.width} slots" * (self.width > 1)


@dataclass(kw_only=True)
class Categorical(Tokens):
    """The token is the cell, and "" for an empty one."""

    kind = "categorical"

    def entries(self, table: Table, rows: str) -> str:
        return f"SELECT i, 0 AS slot, coalesce({cell(table, self.name)}, '') AS token, 1 AS value FROM {rows}"


@dataclass(kw_only=True)
class Cross(Tokens):
    """The columns' tokens, joined by U+001F. Those in `numbers` give "", "-", "0" or "b" + floor(2 ln x)."""

    kind = "cross"
    columns: list[str]
    numbers: list[str]
    missing: list[str]

    def entries(self, table: Table, rows: str) -> str:
        parts = []
        for column in self.columns:
            part = c = cell(table, column)
            if column in self.numbers:
                x = number(c)
                part = f"""CASE WHEN {is_missing(c, self.missing)} THEN '' WHEN {x} < 0 THEN '-'
                    WHEN {x} = 0 THEN '0' ELSE 'b' || floor(2 * ln({x}))::INTEGER END"""
            parts.append(f"coalesce({part}, '')")
        token = f"concat_ws({text(JOINT)}, {', '.join(parts)})"
        return f"SELECT i, 0 AS slot, {token} AS token, 1 AS value FROM {rows}"


@dataclass(kw_only=True)
class Bag(Tokens):
    """Several tokens in a row. The first `slots` are kept, and a slot to spare has id 0 and value 0."""

    weighted = True
    slots: int

    @property
    def width(self) -> int:
        return self.slots


@dataclass(kw_only=True)
class Multi(Bag):
    """The cell's items, each with the value 1/n. A cell with none has the one token ""."""

    kind = "multi"
    separator: str

    def entries(self, table: Table, rows: str) -> str:
        c, joint = cell(table, self.name), text(JOINT)
        joined = f"if(contains({c}, {joint}), {c}, replace({c}, {text(self.separator)}, {joint}))"
        items = f"list_filter(list_transform(split({joined}, {joint}), lambda w: trim(w)), lambda w: w <> '')"
        return f"""SELECT i, slot, coalesce({cleaned("item")}, '') AS token, value FROM (
            SELECT i, unnest(range(n)) AS slot, unnest(items) AS item, 1 / least(n, {self.slots:d}) AS value
            FROM (SELECT i, {items} AS items, greatest(len(items), 1) AS n FROM {rows}))"""


@dataclass(kw_only=True)
class Sparse(Bag):
    """Those entries of a libFM or libffm row whose `by` is from `first` to `last`.

    `by` is "field", "index" or "position", counted from 0. The token is the index, and values are divided
    by `scale`.
    """

    kind = "sparse"
    by: str
    first: int
    last: int
    scale: float

    def entries(self, table: Table, rows: str) -> str:
        key = {"field": "e.field", "index": "e.index", "position": "n - 1"}[self.by]
        own = f"list_filter(c1, lambda e, n: {key} BETWEEN {self.first:d} AND {self.last:d})"
        return f"""SELECT i, slot, e.index::VARCHAR AS token, e.value / {_double(self.scale)} AS value FROM (
            SELECT i, unnest(range(len(own))) AS slot, unnest(own) AS e
            FROM (SELECT i, {own} AS own FROM {rows}))"""


BY_KIND = {kind.kind: kind for kind in (Categorical, Numeric, Dense, Bucketed, Multi, Cross, Sparse)}
