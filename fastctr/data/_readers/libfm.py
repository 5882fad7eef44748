"""libFM and SVMlight (`label index:value ...`), and libffm (`label field:index:value ...`)."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._arrow import TEXT, Texts, as_numpy, matching, text
from .files import BLOCK, blocks
from .part import Part

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
_ENTRIES = {"libfm": rf"\d{{1,18}}:{_NUMBER}", "libffm": rf"\d{{1,9}}:\d{{1,18}}:{_NUMBER}"}
_FORMS = {"libfm": "index:value", "libffm": "field:index:value"}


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


def _lines(path: Path, encoding: str | None, size: int = BLOCK) -> Iterator[tuple[Texts, np.ndarray]]:
    """Those that hold a row, without comments or query ids, and their numbers."""
    first = 1
    for block in blocks(path, encoding, size):
        block = block.replace("\r\n", "\n").replace("\r", "\n") if "\r" in block else block
        lines = pc.split_pattern(pa.array([block], TEXT), "\n").flatten()
        if "#" in block or "qid:" in block:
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
    split = pc.ascii_split_whitespace(lines)
    words, starts = split.flatten(), as_numpy(split.offsets).astype(np.int64)
    firsts = words.take(starts[:-1])
    labelled = ~as_numpy(pc.match_substring(firsts, ":"))
    is_entry = np.ones(len(words), bool)
    is_entry[starts[:-1][labelled]] = False
    parts = pc.split_pattern(words.filter(is_entry), ":")
    *field, index, value = (pc.list_element(parts, n) for n in range(_FORMS[form].count(":") + 1))
    fields = field[0].cast(pa.int32()) if field else pa.array(np.zeros(len(index), np.int32))
    columns = [fields, index.cast(pa.int64()), value.cast(pa.float64())]
    entries = pa.StructArray.from_arrays(columns, ["field", "index", "value"])
    offsets = starts - np.concatenate([[0], labelled.cumsum()])
    return [pc.if_else(labelled, firsts, text("")), pa.LargeListArray.from_arrays(offsets, entries)]
