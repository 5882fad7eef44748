"""A file for each kind of column: how it is recognised, fitted, encoded and saved."""

from .base import Feature
from .bucketed import Bucketed
from .categorical import Categorical
from .cross import Cross
from .integer import Integer
from .multi import Multi
from .numeric import Dense, Numeric
from .real import Real
from .sequence import History
from .sparse import Sparse
from .timestamp import Timestamp
from .vector import Vector

# A column that is not named gets the first of these that recognises it, or else is categorical.
INFERRED: list[type[Feature]] = [Vector, Multi, Timestamp, Real, Integer]
_OTHERS: list[type[Feature]] = [Categorical, Numeric, Dense, Bucketed, Cross, History, Sparse]
BY_KIND = {kind.kind: kind for kind in INFERRED + _OTHERS}
