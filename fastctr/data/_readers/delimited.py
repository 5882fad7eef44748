"""CSV, TSV and their like. Arrow cuts the cells, of records that are known to be whole."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from .._arrow import TEXT, matching
from .._cells import CURRENCY
from .._store import MAX_CELL_BYTES
from .files import BLOCK, blocks
from .head import AROUND_A_NAME, Head, read_head, same_names
from .part import Options, Part
from .records import Record, count_lines

_log = logging.getLogger("fastctr.data")
_HEAD = 1 << 20  # characters
_BEFORE, _AFTER = rf" *[-+]?(?:{CURRENCY} ?)?", rf"(?:[eE][-+]?\d+)?(?:\pZ?(?:{CURRENCY}|%))? *"


def read_delimited(path: Path, options: Options) -> Part:
    like = options.like
    encoding = options.encoding or like.get("encoding")
    start = next(_from_line(blocks(path, encoding, _HEAD), (options.skip or 0) + 1), "")
    if re.match(r'\s*\[?\s*\{\s*"[^"\n]*"\s*:', start):
        raise ValueError(f"{path} is JSON or JSON Lines, which is not read: save it as CSV or Parquet")
    head = read_head(path, start, options)
    decimal = options.decimal or like.get("decimal", ".")
    # A file with another delimiter than the training file's may have decimal points.
    own_decimal = options.decimal or like.get("delimiter") == head.grammar.delimiter
    body = _Body(
        path, encoding, head, decimal, bool(own_decimal) and options.spelling > 1, options.quote is None
    )
    layout = {
        "header": head.names is not None,
        "delimiter": head.grammar.delimiter,
        "quote": head.grammar.quote,
    }
    layout |= {"format": "csv", "decimal": decimal} | ({"encoding": encoding} if encoding else {})
    return Part(str(path), head.names, head.width, body.batches(), layout, body.place)


def _from_line(texts: Iterator[str], line: int) -> Iterator[str]:
    for text in texts:
        ends = list(islice(re.finditer(r"\r\n|\r|\n|(?<![\r\n])\Z", text), line - 1))
        line -= len(ends)
        if rest := text[ends[-1].end() :] if ends else text:
            yield rest


@dataclass(frozen=True)
class _Body:
    path: Path
    encoding: str | None
    head: Head
    decimal: str
    thousands: bool
    quotes_assumed: bool

    def batches(self) -> Iterator[list[pa.ChunkedArray]]:
        grammar = self.head.grammar
        for table in self._tables():
            columns = table.columns
            if grammar.mark != grammar.delimiter:
                columns = [pc.replace_substring(cells, grammar.mark, grammar.delimiter) for cells in columns]
            yield [self._with_points(cells) for cells in columns] if self.decimal == "," else columns

    def place(self, row: int) -> str:
        lines = (record.line for part in self._parts(quickly=False) for record in part)
        return f"line {next(islice(lines, row, None))}"

    def _tables(self) -> Iterator[pa.Table]:
        for part in self._parts(quickly=True):
            if isinstance(part, pa.Table):
                yield part
            elif part:
                quote, quoted = self.head.grammar.quote, self.head.grammar.quoted
                text = "".join(record.text + "\n" for record in part)
                unpadded = (
                    quoted.sub(lambda cell: cell[0].strip(" "), text) if quote and quote in text else text
                )
                table = self._parsed(unpadded, whole=True)
                if len(table) != len(part):
                    raise self._error(part[0], f"{len(part):,} records from here on gave {len(table):,} rows")
                yield table

    def _parts(self, quickly: bool) -> Iterator[pa.Table | list[Record]]:
        """For each block, its checked records, or `quickly` and if nothing in it is irregular, its table."""
        grammar, line, carried = self.head.grammar, self.head.first, ""
        unclosed: Record | None = None
        for block in _from_line(blocks(self.path, self.encoding), line):
            text, carried, unclosed = carried + grammar.marked(block), "", None
            if quickly and (table := self._plain_table(text)) is not None:
                yield table
                line += count_lines(text)
                continue
            records = list(grammar.records(text, line))
            if grammar.quote and grammar.quote in text:
                unclosed = next((each for each in records if grammar.opening.search(each.masked)), None)
            if unclosed:  # perhaps the next block closes it
                records, carried = records[: records.index(unclosed)], text[unclosed.start :]
            yield [row for record in records if (row := self._row(record, warn=quickly))]
            line = unclosed.line if unclosed else line + count_lines(text)
            if len(carried) > BLOCK + MAX_CELL_BYTES:
                break
        if unclosed:
            advice = 'If quotes are plain text in this file, set quote to ""'
            raise self._error(unclosed, f"a quoted cell is not closed properly. {advice}")

    def _plain_table(self, text: str) -> pa.Table | None:
        if (self.head.header and self.head.header in text) or not self.head.grammar.is_plain(text):
            return None
        try:
            table = self._parsed(text, whole=False)
        except pa.ArrowInvalid:  # `_row` mends the record, or names its line
            return None
        alike = table if self.head.names else table.slice(0, 0)  # the rows that may be the header again
        for n, name in enumerate(self.head.names or ()):
            if len(alike):
                pattern = f"[{AROUND_A_NAME}]*(?i:{re.escape(name.strip(AROUND_A_NAME))})[{AROUND_A_NAME}]*"
                alike = alike.filter(matching(alike[n], pattern))
        return None if len(alike) else table

    def _is_header(self, record: Record) -> bool:
        if not self.head.names or self._header_word not in record.text.lower():
            return False
        exact = record.text.removeprefix("\ufeff") == self.head.header
        return exact or same_names(self.head.grammar.cells(record), self.head.names)

    @cached_property
    def _header_word(self) -> str:
        """Its longest, which is far quicker to seek than a record is to cut."""
        return max(re.findall(r"\w+", (self.head.header or "").lower()), key=len, default="")

    def _parsed(self, text: str, whole: bool) -> pa.Table:
        grammar, raw = self.head.grammar, text.encode()
        names = [str(n) for n in range(self.head.width)]
        return csv.read_csv(
            pa.BufferReader(raw),
            csv.ReadOptions(column_names=names, block_size=len(raw) + 1 if whole else MAX_CELL_BYTES),
            csv.ParseOptions(
                delimiter=grammar.mark,
                quote_char=grammar.quote or False,
                newlines_in_values=whole,
                ignore_empty_lines=len(names) > 1,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, TEXT), check_utf8=False),
        )

    def _row(self, record: Record, warn: bool) -> Record | None:
        """The record with just its cells, or None if it is no row."""
        grammar, width = self.head.grammar, self.head.width
        found = record.masked.count(grammar.mark) + 1
        if width > 1 and found != width and not record.text.strip(" \t\x1a"):
            return None
        if width > 1 and self._is_header(record):
            if warn:
                _log.warning(f"{self.path}, line {record.line}: the header comes again, and is skipped")
            return None
        if found > width and not any(grammar.cells(record)[width:]):  # delimiters that end the line
            stop = len(grammar.mark.join(record.masked.split(grammar.mark)[:width]))
            return record._replace(text=record.text[:stop])
        if found != width:
            advice = ". If the table starts further down, set skip" * (record.line == self.head.first)
            cells = record.text[:100].replace(grammar.mark, grammar.delimiter)
            wanted = f"expected {width} cells separated by {grammar.delimiter!r}"
            raise self._error(record, f"{wanted}, found {found}: {cells!r}{advice}")
        # Many writers of TSV never quote, and two stray quotes in a column would make one row of several.
        doubtful = self.quotes_assumed and grammar.mark == "\t" and "\n" in record.text
        if doubtful and any("\n" in cell and cell.count("\t") >= width - 1 for cell in grammar.cells(record)):
            advice = (
                f'If quotes are plain text in this file, set quote to "", and otherwise to {grammar.quote!r}'
            )
            raise self._error(record, f"a quoted cell seems to take in the rows below. {advice}")
        return record

    def _with_points(self, cells: pa.ChunkedArray) -> pa.ChunkedArray:
        """1.234,5 becomes 1234.5. With no comma, three points are taken for an IP address."""
        if not self.thousands:
            return pc.replace_substring_regex(cells, r"^( *[-+]?\d+),(\d+([eE][-+]?\d+)? *)$", r"\1.\2")
        grouped = matching(cells, rf"{_BEFORE}[1-9]\d?\d?(?:(?:\.\d{{3}}){{1,2}}|(?:\.\d{{3}})+,\d+){_AFTER}")
        if grouped.any():
            if (other := matching(cells, rf"{_BEFORE}\d+\.\d+{_AFTER}") & ~grouped).any():
                raise ValueError(
                    f"{self.path}: a column holds {cells.filter(grouped)[0]} and {cells.filter(other)[0]}, "
                    "so its points may mark thousands or decimals: write its numbers in one way"
                )
            cells = pc.if_else(grouped, pc.replace_substring(cells, ".", ""), cells)
        return pc.replace_substring_regex(cells, rf"^({_BEFORE}\d+),(\d+{_AFTER})$", r"\1.\2")

    def _error(self, record: Record, problem: str) -> ValueError:
        return ValueError(f"{self.path}, line {record.line}: {problem}")
