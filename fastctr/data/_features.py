"""What a user says about the columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

KINDS = (
    "categorical",
    "integer",
    "real",
    "timestamp",
    "vector",
    "numeric",
    "bucketed",
    "dense",
    "multi",
    "ignore",
)
_MAX_SLOTS = 10_000


@dataclass(frozen=True, kw_only=True)
class Features:
    """How columns become fields. A column that is not named here has its kind inferred.

    Args:
        categorical: an id for each value
        integer: an id for each value, and one for its quantile bucket
        real: standardised and multiplied into one embedding, and an id for its quantile bucket
        timestamp: ids for the value, its quantile bucket, its hour and its weekday
        vector: lists of numbers of one length, standardised
        numeric: standardised, and multiplied into one embedding
        bucketed: an id for each floor(2 ln x), and for missing, negative and zero
        dense: standardised, and given to the MLP with no embedding
        multi: the mean of the embeddings of a cell's values. A table gives each column's separator; in a
            list it is "|".
        ignore: left out
        default: the kind of every column that is not named, in place of inference
        crosses: lists of columns. Each list becomes a field, named `a*b`, with an id for each combination.
        hashed: for a categorical or multi-valued column or a cross, a number of buckets to hash it into
        min_count: a value that is rarer than this in training gets the unknown id
        max_slots: the most values that a multi-valued field takes from one row
        missing: cells that mean "missing" in a column of numbers, such as -1
        day_first: whether 01/02/2024 is in February, where the dates themselves do not tell
    """

    categorical: Sequence[str] = ()
    integer: Sequence[str] = ()
    real: Sequence[str] = ()
    timestamp: Sequence[str] = ()
    vector: Sequence[str] = ()
    numeric: Sequence[str] = ()
    bucketed: Sequence[str] = ()
    dense: Sequence[str] = ()
    multi: Mapping[str, str] | Sequence[str] = ()
    ignore: Sequence[str] = ()
    default: str | None = None
    crosses: Sequence[Sequence[str]] = ()
    hashed: Mapping[str, int] = field(default_factory=dict)
    min_count: int = 2
    max_slots: int = 64
    missing: Sequence[str | int | float] = ()
    day_first: bool | None = None

    def __post_init__(self) -> None:
        for kind in KINDS:
            names = getattr(self, kind)
            listed = _is_list(names, str | int) or (kind == "multi" and isinstance(names, Mapping))
            self._require(kind, listed, "a list of columns")
        if isinstance(self.multi, Mapping):
            separated = all(isinstance(mark, str) and mark for mark in self.multi.values())
            self._require("multi", separated, "a separator for each column")
        self._require("default", self.default in (None, *KINDS), "one of " + ", ".join(KINDS))
        crosses = _is_list(self.crosses, list | tuple)
        crosses = crosses and all(_is_list(c, str | int) and len(set(c)) == len(c) > 1 for c in self.crosses)
        self._require("crosses", crosses, "a list of lists of two or more different columns")
        hashed = isinstance(self.hashed, Mapping) and all(map(_is_count, self.hashed.values()))
        self._require("hashed", hashed, "a number of buckets for each column, from 1 to 2^31 - 1")
        self._require("min_count", _is_count(self.min_count), "an integer of at least 1")
        slots = _is_count(self.max_slots) and self.max_slots <= _MAX_SLOTS
        self._require("max_slots", slots, f"an integer from 1 to {_MAX_SLOTS:,}")
        self._require("day_first", isinstance(self.day_first, bool | None), "true or false")
        self._require("missing", _is_list(self.missing, str | int | float), "a list of cells")

    def _require(self, key: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(f"features: {key} must be {wanted}, got {getattr(self, key)!r}")


def _is_list(value: object, kind: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, kind) for item in value)


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and 1 <= value < 2**31
