"""Delimited text. The layout comes from the first rows, and DuckDB parses the file strictly by it.

DuckDB's own sniffer is off: it fits the layout to a malformed row, by skipping lines or merging columns.
"""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import duckdb

from ._sql import FALSE, NOT_A_NUMBER, TRUE, Connection, cleaned, one_file
from ._table import Staged
from ._text import compression, lines

_log = logging.getLogger("fastctr.data")
_HEAD = 100
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Csv:
    """`skip` lines, then perhaps a header, come before rows of `width` cells."""

    path: Path
    delimiter: str
    quote: str
    skip: int = 0
    width: int = 0
    header: bool = False

    def records(self, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Each record's first line and its cells, the header's included."""
        with lines(self.path) as file:
            reader = csv.reader(
                islice(file, self.skip, None),
                delimiter=self.delimiter,
                quotechar=self.quote or None,
                quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
                skipinitialspace=self.delimiter != " ",
                strict=strict,
            )
            line = self.skip + 1
            try:
                for cells in reader:
                    yield line, [cell.strip() for cell in cells]
                    line = self.skip + reader.line_num + 1
            except csv.Error as error:
                if not strict:  # a wrong guess at the delimiter can open a quote that never ends
                    return
                raise ValueError(
                    f"{self.path}, line {line}: a quoted cell is not closed properly ({error}). "
                    'If quotes are plain text in this file, set quote to ""'
                ) from None

    def filled(self) -> Iterator[tuple[int, list[str]]]:
        return (record for record in self.records() if any(record[1]))

    def place(self, index: int) -> str:
        rows = (line for line, cells in self.records() if cells or self.width == 1)  # as DuckDB counts
        line = next(islice(rows, index + self.header, None), None)
        return f"line {line}" if line else f"row {index + 1}"

    def with_header(self, names: list[str]) -> "Csv":
        if len(names) != self.width:
            line = next(line for line, cells in self.filled() if len(cells) == self.width)
            raise ValueError(
                f"{self.path}, line {self.skip + 1}: the header has {len(names)} cells separated by "
                f"{self.delimiter!r}, but line {line} has {self.width}. "
                "If the table starts further down, set skip"
            )
        return replace(self, header=True)

    def stage(self, connection: Connection, staged: Staged, decimal: str, quotes_assumed: bool) -> None:
        cells = [f"c{n}" for n in range(self.width)]
        # DuckDB takes a quote after one space, but not after more.
        trimmed = """trim(CASE WHEN starts_with({0}, '  ') AND trim({0})[1] = $4 AND trim({0})[-1] = $4
            THEN replace(trim({0})[2:-2], $4 || $4, $4) ELSE {0} END)"""
        if decimal == ",":
            trimmed = rf"regexp_replace({trimmed}, '^([-+]?\d+),(\d+([eE][-+]?\d+)?)$', '\1.\2')"
        # Many writers of TSV never quote, and two stray quotes in a column would make one row of several.
        doubtful = cells if quotes_assumed and self.delimiter == "\t" else []
        merged = [f"contains({c}, chr(10)) AND len(split({c}, chr(9))) >= {self.width}" for c in doubtful]
        query = f"""
            SELECT {", ".join(f"{cleaned(cell)} AS {cell}" for cell in cells)},
                {" AND ".join(f"coalesce({cell}, '') = ''" for cell in cells)} AS blank,
                {" OR ".join([*merged, "false"])} AS merged
            FROM (
                SELECT {", ".join(f"{trimmed.format(cell)} AS {cell}" for cell in cells)}
                FROM read_csv(
                    $1, auto_detect = false, hive_partitioning = false, compression = $2, delim = $3,
                    quote = $4, escape = $4, skip = $5, header = $6, strict_mode = true,
                    columns = {dict.fromkeys(cells, "VARCHAR")}))"""
        options = compression(self.path), self.delimiter, self.quote, self.skip, self.header
        try:
            staged.write(connection, query, one_file(self.path), *options)
        except (duckdb.InvalidInputException, duckdb.IOException) as error:
            self._find_fault()
            raise ValueError(f"{self.path} cannot be read: {str(error).splitlines()[0]}") from error
        query = "SELECT file_row_number AS i FROM read_parquet($1, file_row_number = true) WHERE "
        blank, joined = (
            connection.execute(query + flag, [one_file(staged.path)]).fetchnumpy()["i"]
            for flag in ("blank", "merged")
        )
        if len(joined):
            raise ValueError(
                f"{self.path}, {self.place(joined[0])}: a quoted cell seems to take in the rows below. If "
                f'quotes are plain text in this file, set quote to "", and otherwise to {self.quote!r}'
            )
        staged.kept[blank] = False
        if len(blank):  # they may have been meant as rows with every value missing
            _log.warning(f"{self.path}: skipped {len(blank):,} empty rows, from {self.place(blank[0])} on")

    def _find_fault(self) -> None:
        """DuckDB counts records where an editor counts lines, and for some faults gives no line."""
        for line, cells in self.records(strict=True):
            if cells == [""] and self.width > 1:
                raise ValueError(f"{self.path}, line {line}: it holds only spaces, so delete it")
            if cells and (len(cells) < self.width or any(cells[self.width :])):
                raise ValueError(
                    f"{self.path}, line {line}: expected {self.width} cells separated by "
                    f"{self.delimiter!r}, found {len(cells)}: {self.delimiter.join(cells)[:100]!r}"
                    + (". If the table starts further down, set skip" if line == self.skip + 1 else "")
                )
        with lines(self.path) as file:
            crlf = next(file).endswith("\r\n")
            for line, content in enumerate(file, 2):
                if content.endswith("\n") and content.endswith("\r\n") != crlf:
                    raise ValueError(f"{self.path}, line {line}: the file mixes CRLF and LF line endings")


def sniff(
    path: Path, delimiters: str, quote: str, skip: int | None, header: bool | None, labelled: bool
) -> tuple[Csv, list[list[str]]]:
    """The layout, less the header, and the table's first records. A tie goes to the earlier delimiter."""
    candidates = [Csv(path, mark, quote, skip or 0) for mark in delimiters]
    heads = {layout: list(islice(layout.filled(), _HEAD)) for layout in candidates}
    if not heads[candidates[0]]:
        raise ValueError(f"{path} is empty")
    shapes = {layout: _shape(head) for layout, head in heads.items()}
    # Spaces separate cells only where nothing else does.
    layout = max(candidates, key=lambda c: (shapes[c][1] > 1, c.delimiter != " ", shapes[c][0]))
    head, width = heads[layout], shapes[layout][1]
    if skip is None and header is not False and width > 1:
        # Lines of one cell are titles if a header follows. Before data, they are malformed rows.
        start = next((n for n, (_, cells) in enumerate(head) if not cells[0] or any(cells[1:])), 0)
        if has_header([cells for _, cells in head[start:]], labelled):
            head = head[start:]
    return replace(layout, skip=head[0][0] - 1, width=width), [cells for _, cells in head]


def has_header(records: list[list[str]], labelled: bool) -> bool:
    """A header has words above numbers, or, where every row has a label, no number or truth value.

    In the second case, at most half of its cells come again in their columns.
    """
    first, *rest = records
    if len(first) > 2 and first == [str(n) for n in range(len(first))]:  # as pandas names bare columns
        return True
    values = sum(cell.isdigit() or (_is_value(cell) and len(cell) > 1) for cell in first)  # y is a name too
    words = again = 0
    for n, cell in enumerate(first):
        below = [cells[n] for cells in rest if n < len(cells) and cells[n]]
        if cell and not _is_value(cell) and cell.lower() not in NOT_A_NUMBER:
            words += len(below) >= min(len(rest), 20) > 0 and all(map(_is_value, below))
        again += any(cell and cells[n : n + 1] == [cell] and cells != first for cells in rest)
    return words > values or (labelled and not values and 2 * again <= len(first))


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in TRUE + FALSE


def _shape(head: list[tuple[int, list[str]]]) -> tuple[int, int]:
    """How many records have the commonest width, and that width."""
    widths = Counter(len(cells) for _, cells in head)
    width = max(widths, key=lambda w: (widths[w], w > 1), default=1)
    return widths[width], width
