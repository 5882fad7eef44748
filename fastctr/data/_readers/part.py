"""What a reader is asked, and what it gives."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import pyarrow as pa
from pydantic import Field

from ..._validation import Natural, check_values

FORMATS = ("csv", "tsv", "parquet", "libfm", "libffm")
MAX_COLUMNS = 10_000
SPELLING = 3  # the number of the rules by which cells become text


@dataclass(frozen=True)
class Options:
    """Those of `read`."""

    format: Annotated[
        str | None, Field(pattern=f"^({'|'.join(FORMATS)})$", description=f"one of {', '.join(FORMATS)}")
    ] = None
    header: bool | None = None
    delimiter: Annotated[
        str | None, Field(pattern=r"^(::|[^\r\n])$", description="one character or '::'")
    ] = None
    columns: Annotated[Sequence[Any] | None, Field(description="a list of names")] = None
    skip: Annotated[Natural | None, Field(description="a number of lines")] = None
    quote: Annotated[
        str | None, Field(pattern=r"^[\x00-\x09\x0b\x0c\x0e-\x7f]?$", description="one character or empty")
    ] = None
    decimal: Annotated[str | None, Field(pattern="^[.,]$", description="'.' or ','")] = None
    encoding: Annotated[str | None, Field(description="a name such as cp1252")] = None
    expect: Annotated[Sequence[Any], Field(description="a list of names")] = ()
    like: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_values(Options, {key: x for key, x in vars(self).items() if key != "like" and x is not None})

    @property
    def spelling(self) -> int:
        """An encoder keeps that of its training. A layout that names none is of the second."""
        return self.like.get("spelling", 2) if self.like else SPELLING

    @property
    def labels(self) -> list[str]:
        """The columns of the labels of the encoder that it is `like`."""
        label = self.like.get("label", [])
        return [label] if isinstance(label, str) else list(label)


@dataclass(frozen=True)
class Part:
    """One file or frame.

    Attributes:
        names: its own, or None if it has none
        batches: each is a list of columns
        place: where the row of an index lies, for messages
        typed: the column at a position in the source's own type, or None if that is text or not Arrow's
    """

    source: str
    names: list[str] | None
    width: int
    batches: Iterable[Sequence[pa.Array | pa.ChunkedArray]]
    layout: dict[str, Any]
    place: Callable[[int], str] = field(default=lambda row: f"row {row + 1}")
    typed: Callable[[int], pa.ChunkedArray | None] = field(default=lambda position: None)

    def __post_init__(self) -> None:
        if not 1 <= self.width <= MAX_COLUMNS:
            raise ValueError(
                f"{self.source} has {self.width:,} columns, and the limit is 1 to {MAX_COLUMNS:,}"
            )
