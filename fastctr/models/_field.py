"""The description of a model's input."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral


@dataclass(frozen=True)
class Field:
    """One feature of a sample.

    Args:
        name: for options, read-outs and errors
        size: its ids run from 0 to size - 1. A numeric feature has size 1, and its number goes in `values`.
        slots: the columns of `ids` and `values` that it owns. Their embeddings are summed.
        sequence_of: the name of a candidate's field, if the slots hold a history of such ids, oldest first.
            It has that field's size and shares its embeddings.
    """

    name: str
    size: int
    slots: int = 1
    sequence_of: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a field's name must be a string, got {self.name!r}")
        for key in ("size", "slots"):
            count = getattr(self, key)
            if not isinstance(count, Integral):
                raise TypeError(f"field {self.name!r}: {key} must be an integer, got {count!r}")
            if count < 1:
                raise ValueError(f"field {self.name!r}: {key} must be at least 1, got {count}")
            object.__setattr__(self, key, int(count))  # a NumPy integer would be traced as a tensor


Fields = Iterable[Field | int]


def as_fields(fields: Fields) -> tuple[Field, ...]:
    """A bare size at position n becomes the field `field_n`."""
    if not isinstance(fields, Iterable):
        raise TypeError(f"fields must be a list of Field or of sizes, got {fields!r}")
    found = tuple(f if isinstance(f, Field) else Field(f"field_{n}", f) for n, f in enumerate(fields))
    for name, count in Counter(field.name for field in found).items():
        if count > 1:
            raise ValueError(f"field names must differ, got {name!r} {count} times")
    sizes = {field.name: field.size for field in found if field.sequence_of is None}
    for field in found:
        if field.sequence_of is None:
            continue
        start = f"field {field.name!r} is a sequence of {field.sequence_of!r}"
        if field.sequence_of not in sizes:
            raise ValueError(f"{start}, which must be among the fields and no sequence itself")
        if field.size != sizes[field.sequence_of]:
            raise ValueError(f"{start}, so its size must be {sizes[field.sequence_of]}, got {field.size}")
    return found


def row_counts(fields: Sequence[Field]) -> list[int]:
    """How many rows each adds to a table of embeddings. A sequence adds none."""
    return [field.size if field.sequence_of is None else 0 for field in fields]


def position(fields: Sequence[Field], key: str | int) -> int:
    """The place of a field that is given by name or by position."""
    names = [field.name for field in fields]
    if key in names:
        return names.index(key)
    if isinstance(key, Integral) and 0 <= int(key) < len(fields):
        return int(key)
    raise ValueError(f"there is no field {key!r}: the {len(names)} fields are {', '.join(names)}")


def positions(fields: Sequence[Field], keys: Iterable[str | int], option: str) -> list[int]:
    if isinstance(keys, str) or not isinstance(keys, Iterable):
        raise TypeError(f"{option} must be a list of field names or positions, got {keys!r}")
    found = [position(fields, key) for key in keys]
    if len(set(found)) < len(found):
        raise ValueError(f"{option} must not repeat a field, got {keys!r}")
    return found
