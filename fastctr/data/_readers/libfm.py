"""libFM and SVMlight (`label index:value ...`), and libffm (`label field:index:value ...`)."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from .._arrow import TEXT, Texts, as_numpy, matching, text, utf8
from .files import blocks
from .part import Part

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
_ENTRIES = {"libfm": rf"\d{{1,18}}:{_NUMBER}", "libffm": rf"\d{{1,9}}:\d{{1,18}}:{_NUMBER}"}
_FORMS = {"libfm": "index:value", "libffm": "field:index:value"}
_BLOCK = 1 << 20  # characters, so that the passes over them stay in the cache
_ENTRY = pa.schema({"field": pa.int32(), "index": pa.int64(), "value": pa.float64()})
_SPACES_AS_LINE_ENDS = bytes.maketrans(b" \t\f", b"\n\n\n")


def sniff(path: Path, encoding: str | None) -> str | None:
    """The format, if the first row that has entries is in either."""
    for line in next(_lines(path, encoding, 1 << 16), (pa.array([]),))[0][:100].to_pylist():
        words = line.split()
        entries = words[1:] if re.fullmatch(_NUMBER, words[0]) else words
        if entries:
            fits = (form for form, entry in _ENTRIES.items() if re.fullmatch(entry, entries[0]))
            return next(fits, None) if all(":" in word for word in entries) else None
    return None


def read_libfm(path: Path, form: str, encoding: str | None) -> Part:
    """The label, "" in a row that has none, and a list of (field, index, value)."""

    def place(row: int) -> str:
        return (
            f"line {next(islice((n for _, numbers in _lines(path, encoding) for n in numbers), row, None))}"
        )

    batches = (_parsed(path, form, *lines) for lines in _lines(path, encoding))
    return Part(str(path), ["label", "features"], 2, batches, {"format": form}, place)


def _lines(path: Path, encoding: str | None, size: int = _BLOCK) -> Iterator[tuple[Texts, np.ndarray]]:
    """Those that hold a row, without comments or query ids, and their numbers."""
    first = 1
    for block in blocks(path, encoding, size):
        block = block.replace("\r\n", "\n").replace("\r", "\n") if "\r" in block else block
        lines = pc.split_pattern(pa.array([block], TEXT), "\n").flatten()
        if "#" in block or "q" in block:  # one character is found much faster than "qid:"
            lines = pc.replace_substring_regex(lines, r"#.*|\bqid:\S+", "")
        lines = pc.ascii_trim_whitespace(lines)
        filled = as_numpy(pc.not_equal(lines, ""))
        yield lines.filter(filled), first + np.flatnonzero(filled)
        first += len(lines) - 1


def _parsed(path: Path, form: str, lines: Texts, numbers: np.ndarray) -> list[pa.Array]:
    entry = _ENTRIES[form]
    if not (whole := matching(lines, rf"(?:[^\s:]+|{entry})(?:\s+{entry})*")).all():
        words = lines[int(whole.argmin())].as_py().split()
        word = next(
            (w for w in words[":" not in words[0] :] if not re.fullmatch(entry, w, re.ASCII)), words[0]
        )
        raise ValueError(f"{path}, line {numbers[whole.argmin()]}: expected {_FORMS[form]}, got {word!r}")
    firsts = pc.list_element(pc.ascii_split_whitespace(lines, max_splits=1), 0)
    labels = pc.if_else(pc.match_substring(firsts, ":"), text(""), firsts)
    entries, starts = _entries(lines, as_numpy(pc.binary_length(labels)), _FORMS[form].split(":"))
    return [labels, pa.LargeListArray.from_arrays(starts, entries)]


def _entries(lines: Texts, label_lengths: np.ndarray, names: list[str]) -> tuple[pa.Array, np.ndarray]:
    """And each line's first. With an entry a line and no labels, they are CSV, which Arrow reads fast."""
    content, bounds = utf8(pc.binary_join_element_wise(lines, text(""), text("\n")))
    characters = np.frombuffer(bytearray(content.translate(_SPACES_AS_LINE_ENDS)), np.uint8)
    shifts = bounds[:-1] - (label_lengths.cumsum() - label_lengths)
    characters[np.arange(label_lengths.sum()) + shifts.repeat(label_lengths)] = ord("\n")
    starts = np.flatnonzero(characters == ord(":")).searchsorted(bounds) // (len(names) - 1)
    table = _ENTRY.empty_table()
    if starts[-1]:
        table = csv.read_csv(
            pa.py_buffer(characters),
            csv.ReadOptions(column_names=names, block_size=len(characters) + 1),
            csv.ParseOptions(delimiter=":", quote_char=False),
            csv.ConvertOptions(column_types=_ENTRY, null_values=[]),
        )
    columns = [
        table[name].combine_chunks() if name in names else np.zeros(len(table), np.int32)
        for name in _ENTRY.names
    ]
    return pa.StructArray.from_arrays(columns, _ENTRY.names), starts
