"""Where the records of delimited text begin and end. The head and the body of a file both go by this."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from .._arrow import TEXT, matching

_STAND_IN = "\x1e"  # for a delimiter that Arrow does not take
_LINE = re.compile(r"([^\r\n]*)(?:\r\n|\r|\n)|([^\r\n]+)")


class Record(NamedTuple):
    """`masked` is `text` with each quoted cell as x's, so that only true delimiters are left."""

    line: int
    start: int
    text: str
    masked: str


class Grammar:
    """`mark` is the one character that stands for `delimiter` in `marked` text."""

    def __init__(self, delimiter: str, quote: str) -> None:
        self.delimiter, self.quote = delimiter, quote
        self.mark = delimiter if len(delimiter.encode()) == 1 else _STAND_IN
        self._ends = rf"\x{ord(self.mark):02x}\r\n"
        self._quote = rf"\x{ord(quote or chr(0)):02x}"
        self._padding = "" if delimiter == " " else " *"

    def marked(self, text: str) -> str:
        return text if self.mark == self.delimiter else text.replace(self.delimiter, self.mark)

    @cached_property
    def opening(self) -> re.Pattern[str]:
        return re.compile(f"(?<![^{self._ends}]){self._padding}{self._quote}")

    @cached_property
    def quoted(self) -> re.Pattern[str]:
        q = self._quote
        return re.compile(
            f"{self.opening.pattern}([^{q}]*(?:{q}{q}[^{q}]*)*){q}{self._padding}(?![^{self._ends}])"
        )

    def is_plain(self, text: str) -> bool:
        """Whether each line is a record, and each quote is where Arrow expects it."""
        if not self.quote or self.quote not in text:
            return True
        q, ends = self._quote, self._ends
        cell = rf"(?:{q}(?:[^{q}\r\n]|{q}{q})*{q}|{self._padding}(?:[^ {q}{ends}][^{ends}]*)?)"
        return bool(matching(pa.array([text], TEXT), f"{cell}(?:[{ends}]{cell})*")[0])

    def records(self, text: str, line: int) -> Iterator[Record]:
        has_quotes = self.quote and self.quote in text
        masked = self.quoted.sub(lambda cell: "x" * len(cell[0]), text) if has_quotes else text
        for found in _LINE.finditer(masked):
            start, stop = found.span(found.lastindex or 0)
            yield Record(line, start, text[start:stop], masked[start:stop])
            line += 1 + count_lines(text[start:stop])

    def cells(self, record: Record) -> list[str]:
        cells, start = [], 0
        for masked in record.masked.split(self.mark):
            cell, start = record.text[start : start + len(masked)], start + len(masked) + 1
            if quoted := self.quoted.fullmatch(cell):
                cell = quoted[1].replace(2 * self.quote, self.quote)
            cells.append(cell.replace(self.mark, self.delimiter).strip())
        return cells


def count_lines(text: str) -> int:
    """Its line ends."""
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)
