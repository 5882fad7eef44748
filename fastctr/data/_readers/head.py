"""What the first records of delimited text tell: its delimiter, its titles and its header."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from .._cells import FALSE, NOT_A_NUMBER, TRUE
from .._table import folded
from .part import Options
from .records import Grammar, Record

_RECORDS = 100
_DELIMITERS = ["\t", ";", ",", "|", "::"]  # the least likely to stand inside a cell first
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Head:
    """The rows start at line `first`, and have `width` cells. `header` is the record that has the `names`."""

    grammar: Grammar
    first: int
    width: int
    header: str | None = None
    names: list[str] | None = None


def read_head(path: Path, text: str, options: Options) -> Head:
    """`text` is the start of the file, after the lines that are to be skipped."""
    like, line = options.like, (options.skip or 0) + 1
    quote = like.get("quote", '"') if options.quote is None else options.quote
    delimiters = ["\t"] if options.format == "tsv" else [like.get("delimiter", " "), *_DELIMITERS]
    delimiters = [options.delimiter] if options.delimiter else delimiters
    if quote in delimiters:
        raise ValueError(f"quote must not be a delimiter, got {quote!r}")
    heads = {grammar: _filled(grammar, text, line) for grammar in (Grammar(d, quote) for d in delimiters)}
    if not text.strip():
        raise ValueError(f"{path} is empty")

    known = {
        folded(str(name))
        for name in (*(options.columns or like.get("columns", ())), *like.get("renamed", ()))
    }
    # Without a header in training, the label's name may as well be one of its values.
    labelled = like.get("header") is not False
    telling = {folded(name) for name in (*options.expect, like.get("label", "label"))}
    telling = telling if labelled and not options.columns else set()

    def fit(grammar: Grammar) -> tuple[bool, bool, bool, int]:
        """A tie goes to the earlier delimiter, and spaces separate cells only where nothing else does."""
        records, width = _shape(heads[grammar])
        named = any(
            (known | telling) & set(map(folded, cells)) for _, cells in heads[grammar][:1] if cells[1:]
        )
        return named and width > 1, width > 1, grammar.delimiter != " ", records

    grammar = max(heads, key=fit)
    records, rows = [record for record, _ in heads[grammar]], [cells for _, cells in heads[grammar]]
    if not rows:
        return Head(grammar, line, text.strip().splitlines()[0].count(grammar.delimiter) + 1)
    if options.header is not False and len(rows[0]) == 1 and folded(rows[0][0]) in known:
        grammar = Grammar(options.delimiter or like.get("delimiter", ","), quote)
        return _headed(grammar, records[0], rows[0])  # one column, whatever its cells hold
    width = _shape(heads[grammar])[1]
    if options.header is False:
        return Head(grammar, line, width)

    titles = 0
    if options.skip is None and width > 1:
        titles = next((n for n, cells in enumerate(rows) if not cells[0] or any(cells[1:])), 0)
        preamble = next(
            n for n, cells in enumerate(rows) if (n >= titles and len(cells) == width) or n == len(rows) - 1
        )
        if not _names_a_column(rows[titles:], telling) and _names_a_column(rows[preamble:], telling):
            titles = preamble
    for start in dict.fromkeys([titles, 0] if options.header else [titles]):
        below = rows[start:]
        named = 2 * len(known.intersection(map(folded, below[0]))) > len(below[0])
        if named or _names_a_column(below, telling) or _looks_like_names(below, labelled):
            return _headed(grammar, records[start], below[0], width)
    return _headed(grammar, records[0], rows[0], width) if options.header else Head(grammar, line, width)


def _filled(grammar: Grammar, text: str, line: int) -> list[tuple[Record, list[str]]]:
    parsed = ((record, grammar.cells(record)) for record in grammar.records(grammar.marked(text), line))
    return list(islice(((record, cells) for record, cells in parsed if any(cells)), _RECORDS))


def _headed(grammar: Grammar, record: Record, names: list[str], width: int = 1) -> Head:
    names = names if any(names[width:]) else names[:width]  # a delimiter may end the header alone
    lines = len(re.findall(r"\r\n|\r|\n", record.text)) + 1
    return Head(grammar, record.line + lines, len(names), record.text, names)


def _shape(head: list[tuple[Record, list[str]]]) -> tuple[int, int]:
    """How many records have the commonest width, and that width."""
    widths = Counter(len(cells) for _, cells in head)
    width = max(widths, key=lambda w: (widths[w], w > 1), default=1)
    return widths[width], width


def _comes_again(rows: list[list[str]], n: int) -> bool:
    return any(cells[n : n + 1] == [rows[0][n]] and cells != rows[0] for cells in rows[1:])


def _names_a_column(rows: list[list[str]], names: set[str]) -> bool:
    return any(folded(cell) in names and not _comes_again(rows, n) for n, cell in enumerate(rows[0]))


def _looks_like_names(rows: list[list[str]], labelled: bool) -> bool:
    """A header has words above numbers, or, where every row has a label, no number or truth value.

    In the second case, at most half of its cells come again in their columns.
    """
    first, *rest = rows
    if len(first) > 2 and first == [str(n) for n in range(len(first))]:  # as pandas names bare columns
        return True
    rest = [cells for cells in rest if cells != first]
    values = sum(cell.isdigit() or (_is_value(cell) and len(cell) > 1) for cell in first)  # y is a name too
    words = again = 0
    for n, cell in enumerate(first):
        below = [cells[n] for cells in rest if n < len(cells) and cells[n]]
        if not _is_value(cell) and cell.lower() not in NOT_A_NUMBER:
            words += len(below) >= min(len(rest), 20) > 0 and all(map(_is_value, below))
        again += cell in below
    return words > values or (labelled and not values and 2 * again <= len(first))


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in TRUE + FALSE
