"""What a reader is asked, and what it gives."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

FORMATS = ("csv", "tsv", "parquet", "libfm", "libffm")
MAX_COLUMNS = 10_000


@dataclass(frozen=True)
class Options:
    """Those of `read`."""

    format: str | None = None
    header: bool | None = None
    delimiter: str | None = None
    columns: Sequence[str] | None = None
    skip: int | None = None
    quote: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    expect: Sequence[str] = ()
    like: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        delimiter, quote = self.delimiter, self.quote
        for name, holds, wanted in (
            ("format", self.format in FORMATS, "one of " + ", ".join(FORMATS)),
            ("header", isinstance(self.header, bool), "true or false"),
            ("delimiter", delimiter == "::" or _is_character(delimiter), "one character or '::'"),
            ("columns", isinstance(self.columns, list | tuple), "a list of names"),
            ("expect", isinstance(self.expect, list | tuple), "a list of names"),
            ("skip", isinstance(self.skip, int) and self.skip >= 0, "a number of lines"),
            (
                "quote",
                quote == "" or (_is_character(quote) and str(quote).isascii()),
                "one character or empty",
            ),
            ("decimal", self.decimal in (".", ","), "'.' or ','"),
            ("encoding", isinstance(self.encoding, str), "a name such as cp1252"),
        ):
            if (value := getattr(self, name)) is not None and not holds:
                raise ValueError(f"{name} must be {wanted}, got {value!r}")

    @property
    def format_1(self) -> bool:
        """Whether the rows are for an encoder of format 1."""
        return self.like.get("spelling") == 1


def _is_character(value: object) -> bool:
    return isinstance(value, str) and len(value) == 1 and value not in "\r\n"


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
