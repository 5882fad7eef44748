"""What a user says about the columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, AllowInfNan, Field

from .._validation import Count, check_fields

Kind = Literal[
    "categorical", "integer", "real", "timestamp", "vector", "numeric", "bucketed", "dense", "multi", "ignore"
]
KINDS: tuple[str, ...] = get_args(Kind)


def _several(columns: Sequence[str | int]) -> Sequence[str | int]:
    if not len(set(columns)) == len(columns) > 1:
        raise ValueError
    return columns


_Columns = Annotated[Sequence[str | int], Field(description="a list of columns")]
_Separators = Annotated[
    Mapping[str, Annotated[str, Field(min_length=1)]] | Sequence[str | int],
    Field(description="a list of columns, or a separator for each column"),
]
_Candidates = Annotated[
    Mapping[str, str | int], Field(description='a candidate column for each, such as {history = "item"}')
]
_Crosses = Annotated[
    Sequence[Annotated[Sequence[str | int], AfterValidator(_several)]],
    Field(description="a list of lists of two or more different columns"),
]
_Buckets = Annotated[
    Mapping[str, Annotated[int, Field(ge=1, lt=2**31)]],
    Field(description="a number of buckets for each column, from 1 to 2^31 - 1"),
]
_Cells = Annotated[
    Sequence[str | bool | Annotated[float, AllowInfNan()]], Field(description="a list of cells")
]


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
        sequence: for each column of histories, the column of the candidate, whose ids and embeddings it
            shares. Its values stay in order. Under `multi`, it may be given a separator.
        ignore: left out
        default: the kind of every column that is not named, in place of inference
        crosses: lists of columns. Each list becomes a field, named `a*b`, with an id for each combination.
        hashed: for a categorical or multi-valued column or a cross, a number of buckets to hash it into
        min_count: a value that is rarer than this in training gets the unknown id
        max_slots: the most values that a multi-valued field takes from one row. A sequence keeps its last.
        missing: cells that mean "missing" in a column of numbers, such as -1
        day_first: whether 01/02/2024 is in February, where the dates themselves do not tell
    """

    categorical: _Columns = ()
    integer: _Columns = ()
    real: _Columns = ()
    timestamp: _Columns = ()
    vector: _Columns = ()
    numeric: _Columns = ()
    bucketed: _Columns = ()
    dense: _Columns = ()
    multi: _Separators = ()
    sequence: _Candidates = field(default_factory=dict)
    ignore: _Columns = ()
    default: Kind | None = None
    crosses: _Crosses = ()
    hashed: _Buckets = field(default_factory=dict)
    min_count: Count = 2
    max_slots: Annotated[int, Field(ge=1, le=10_000, description="an integer from 1 to 10,000")] = 64
    missing: _Cells = ()
    day_first: bool | None = None

    def __post_init__(self) -> None:
        check_fields(self, "features: ")

    def _named(self) -> list[str]:
        """The columns that it asks to be used."""
        groups = [*(getattr(self, kind) for kind in KINDS if kind != "ignore"), *self.crosses, self.hashed]
        groups += self.sequence.items()
        return [str(name) for group in groups for name in group]
