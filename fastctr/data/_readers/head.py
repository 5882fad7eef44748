"""What the first records of delimited text tell: its delimiter, its titles and its header."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from .._cells import FALSE, NOT_A_NUMBER, TRUE
from .._table import folded
from .part import Options
from .records import Grammar, Record, count_lines

AROUND_A_NAME = "\ufeff\"' \t"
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
    telling = {folded(name) for name in (*options.expect, *(options.labels or ["label"]))}
    telling = telling if labelled and not options.columns else set()

    grammar = max(heads, key=lambda each: _merit(each, heads[each], known | telling))
    records, rows = [record for record, _ in heads[grammar]], [cells for _, cells in heads[grammar]]
    rows = [rows[0] if same_names(cells, rows[0]) else cells for cells in rows]
    if not rows:
        return Head(grammar, line, text.strip().splitlines()[0].count(grammar.delimiter) + 1)
    if options.header is not False and len(rows[0]) == 1 and folded(rows[0][0]) in known:
        grammar = Grammar(options.delimiter or like.get("delimiter", ","), quote)
        return _headed(grammar, records[0], rows[0])  # one column, whatever its cells hold
    width = _shape(heads[grammar])[1]
    if options.header is False:
        return Head(grammar, line, width)

    titles = _count_titles(rows, width, telling) if options.skip is None and width > 1 else 0
    below = rows[titles:]
    named = 2 * len(known.intersection(map(folded, below[0]))) > len(below[0])
    if named or _names_a_column(below, telling) or _has_words_above_numbers(below):
        return _headed(grammar, records[titles], below[0], width)
    if labelled and _may_be_names(below):
        if options.columns and not options.header:
            raise ValueError(f"{path} starts with {below[0][:5]}, which may be names or data: set header")
        return _headed(grammar, records[titles], below[0], width)
    return _headed(grammar, records[0], rows[0], width) if options.header else Head(grammar, line, width)


def same_names(cells: list[str], names: list[str]) -> bool:
    """In any letter case. A byte-order mark may hide a cell's quotes, and delimiters may end a line."""
    pairs = zip_longest(cells, names, fillvalue="")
    return all(a.strip(AROUND_A_NAME).lower() == b.strip(AROUND_A_NAME).lower() for a, b in pairs)


def _merit(grammar: Grammar, head: list[tuple[Record, list[str]]], names: set[str]) -> tuple[int, ...]:
    """Of a delimiter. A tie goes to the earlier, and spaces separate cells only if nothing else does."""
    records, width = _shape(head)
    if width == 1:
        return (0, 0, grammar.delimiter != " ", records)
    named = len(head[0][1]) > 1 and not names.isdisjoint(map(folded, head[0][1]))
    has_numbers = grammar.delimiter == "\t" or any(map(_is_value, head[-1][1]))
    return named, 1, grammar.delimiter != " ", records, has_numbers


def _count_titles(rows: list[list[str]], width: int, telling: set[str]) -> int:
    """Records of one cell are titles. So are others that fall short, if the next has a telling name."""
    titles = next((n for n, cells in enumerate(rows) if not cells[0] or any(cells[1:])), 0)
    full = next(
        (n for n, cells in enumerate(rows) if n >= titles and len(cells) == width and cells[-1]), titles
    )
    later = not _names_a_column(rows[titles:], telling) and _names_a_column(rows[full:], telling)
    return full if later else titles


def _filled(grammar: Grammar, text: str, line: int) -> list[tuple[Record, list[str]]]:
    parsed = ((record, grammar.cells(record)) for record in grammar.records(grammar.marked(text), line))
    return list(islice(((record, cells) for record, cells in parsed if any(cells)), _RECORDS))


def _headed(grammar: Grammar, record: Record, names: list[str], width: int = 1) -> Head:
    names = names if any(names[width:]) else names[:width]  # a delimiter may end the header alone
    return Head(grammar, record.line + 1 + count_lines(record.text), len(names), record.text, names)


def _shape(head: list[tuple[Record, list[str]]]) -> tuple[int, int]:
    """How many records have the commonest width, and that width."""
    widths = Counter(len(cells) for _, cells in head)
    width = max(widths, key=lambda w: (widths[w], w > 1), default=1)
    return widths[width], width


def _comes_again(rows: list[list[str]], n: int) -> bool:
    return any(cells[n : n + 1] == [rows[0][n]] and cells != rows[0] for cells in rows[1:])


def _names_a_column(rows: list[list[str]], names: set[str]) -> bool:
    return any(folded(cell) in names and not _comes_again(rows, n) for n, cell in enumerate(rows[0]))


def _has_words_above_numbers(rows: list[list[str]]) -> bool:
    first, words = rows[0], 0
    if len(first) > 2 and first == [str(n) for n in range(len(first))]:  # as pandas names bare columns
        return True
    for cell, below in zip(first, _below(rows), strict=True):
        if not _is_value(cell) and cell.lower() not in NOT_A_NUMBER:
            words += len(below) >= min(len(rows) - rows.count(first), 20) > 0 and all(map(_is_value, below))
    return words > _count_values(first)


def _may_be_names(rows: list[list[str]]) -> bool:
    """Whether the first row has only words, and at most half of them are like the cells below."""

    def form(cell: str) -> str:
        return re.sub(r"(?i)[a-f\d]*\d[a-f\d]*", "0", cell)  # so that u17 is like u3

    alike = sum(form(cell) in map(form, below) for cell, below in zip(rows[0], _below(rows), strict=True))
    return not _count_values(rows[0]) and 2 * alike <= len(rows[0])


def _below(rows: list[list[str]]) -> list[list[str]]:
    """For each cell of the first row, the filled ones under it."""
    rest = [cells for cells in rows if cells != rows[0]]
    return [[cells[n] for cells in rest if n < len(cells) and cells[n]] for n in range(len(rows[0]))]


def _count_values(cells: list[str]) -> int:
    return sum(cell.isdigit() or (_is_value(cell) and len(cell) > 1) for cell in cells)  # y is a name too


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or cell.lower() in TRUE + FALSE
