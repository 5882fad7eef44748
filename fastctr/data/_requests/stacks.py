"""A request's columns in stacks: those of one type and length, which are converted together."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, compress
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._arrow import TEXT, Texts, utf8
from .._cells import gaps, numbers_and_gaps, trimmed
from .._readers.typed import arrow_text, cell_texts
from .._store import MAX_CELL_BYTES
from .header import Header

_PYTHON_NUMBERS = {int, float, NoneType}
_NUMPY_NUMBERS = {np.dtype(code) for code in "bhilqBHILQd"}  # a float32 stands for its shortest decimal
_ARROW_NUMBERS = {pa.from_numpy_dtype(kind).id for kind in _NUMPY_NUMBERS}
_ARROW_TEXTS = {TEXT.id, pa.string().id}
PLAIN_ARROW_TYPES = _ARROW_NUMBERS | _ARROW_TEXTS | {pa.null().id}


class Stack:
    """The columns at `positions`, of `size` cells each. The sources of numbers come first."""

    def __init__(self, header: Header, positions: list[int], size: int) -> None:
        self.header, self.positions, self.size = header, positions, size
        self._numbers: dict[tuple[str, ...], tuple[np.ndarray, np.ndarray]] = {}

    def column(self, n: int) -> Texts:
        """In its one spelling."""
        raise NotImplementedError

    def numbers(self, missing: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The `numbers_and_gaps` of at least the sources of numbers, as [columns, size]."""
        if (key := tuple(missing)) not in self._numbers:
            self._numbers[key] = self._numbers_and_gaps(missing)
        return self._numbers[key]

    def _numbers_and_gaps(self, missing: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError


class TextStack(Stack):
    def __init__(self, header: Header, positions: list[int], written: Texts) -> None:
        super().__init__(header, positions, len(written) // len(positions))
        large = written.get_total_buffer_size() > MAX_CELL_BYTES
        if large and pc.max(pc.binary_length(written)).as_py() > MAX_CELL_BYTES:
            raise ValueError("a cell is too long")
        self._texts = header.spelling(trimmed(written))

    def column(self, n: int) -> Texts:
        return self._texts.slice(n * self.size, self.size)

    def spans(self) -> tuple[bytes, np.ndarray, np.ndarray]:
        """The texts' bytes, and their starts and ends as [columns, size]."""
        content, bounds = utf8(self._texts)
        return content, bounds[:-1].reshape(-1, self.size), bounds[1:].reshape(-1, self.size)

    def _numbers_and_gaps(self, missing: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        columns = len(self.header.number_positions.intersection(self.positions))
        x, gone = numbers_and_gaps(self._texts.slice(0, columns * self.size), missing)
        return x.reshape(-1, self.size), gone.reshape(-1, self.size)


class NumberStack(Stack):
    """Cells that a double holds exactly, or NaN. The text of each would give the same double back."""

    def __init__(self, header: Header, positions: list[int], x: np.ndarray) -> None:
        super().__init__(header, positions, x.shape[1])
        self.x = x

    def column(self, n: int) -> Texts:
        return self.header.spelling(arrow_text(pa.array(self.x[n])))

    def _numbers_and_gaps(self, missing: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        gone = gaps(self.x, missing)
        return np.where(gone, np.nan, self.x) if missing else self.x, gone


def stacked(header: Header, columns: Sequence[Any]) -> list[Stack]:
    groups: dict[tuple[str, int], dict[int, Any]] = defaultdict(dict)
    for position in header.order:
        form, cells = _form(columns[position], header)
        groups[form, len(columns[position])][position] = cells
    stacks: list[Stack] = []
    for (form, size), group in groups.items():
        positions, members = list(group), list(group.values())
        if form == "Python numbers":
            x = np.fromiter(chain.from_iterable(members), np.float64, len(members) * size)
            stacks += _number_stacks(header, positions, x.reshape(-1, size), columns)
        elif form == "numbers":
            stacks += _number_stacks(header, positions, np.array(members, np.float64), columns)
        elif form == "joined":
            stacks.append(TextStack(header, positions, _split("\0".join(members))))
        else:
            texts = pa.concat_arrays(list(chain.from_iterable(members)))
            stacks.append(TextStack(header, positions, arrow_text(texts)))
    return stacks


def _form(cells: Any, header: Header) -> tuple[str, Any]:
    """The name of a form that a column can take cheaply, and its cells in that form."""
    kind = type(cells)
    if (
        kind is pa.ChunkedArray
        and len(cells) == 1
        and cells.type.id in PLAIN_ARROW_TYPES
        and not header.format_1
    ):
        kind, cells = list, cells.to_pylist()  # format 1 writes Python's large floats in another way
    elif kind is np.ndarray and cells.ndim == 1:
        if cells.dtype in _NUMPY_NUMBERS:
            return "numbers", cells
        if cells.dtype.kind in "OU":
            kind, cells = list, cells.tolist()
    if kind is list or kind is tuple:
        if type(cells[0]) in _PYTHON_NUMBERS and _PYTHON_NUMBERS.issuperset(map(type, cells)):
            return "Python numbers", cells
        try:
            joined = "\0".join(cells)
        except TypeError:
            joined = "\0".join(cell_texts(cells))
        if joined.count("\0") < len(cells):
            return "joined", joined
    elif kind is pa.ChunkedArray:
        if (arrow_type := cells.type.id) in _ARROW_NUMBERS:
            return "numbers", cells.to_numpy()
        if arrow_type in _ARROW_TEXTS:
            return f"Arrow type {arrow_type}", map(cells.chunk, range(cells.num_chunks))
    return f"Arrow type {TEXT.id}", [header.written(cells)]


def _split(joined: str) -> Texts:
    """At each NUL. Python joins strings several times faster than Arrow reads them."""
    content = joined.encode()
    ends = (np.frombuffer(b"\0" + content + b"\0", np.uint8) == 0).nonzero()[0]
    buffers = [None, pa.py_buffer(ends - np.arange(len(ends))), pa.py_buffer(content.translate(None, b"\0"))]
    return pa.Array.from_buffers(TEXT, len(ends) - 1, buffers)


def _number_stacks(
    header: Header, positions: list[int], x: np.ndarray, columns: Sequence[Any]
) -> list[Stack]:
    """A column goes as text if a double may not be exact, or if a fraction in it is to be a token."""
    odd = (np.abs(x) >= 2**53) | ((np.floor(x) < x) & (header.features[positions, None] >= 0))
    if header.format_1:  # in which -0.0 may be -0
        odd |= (x == 0) & np.signbit(x)
    x += 0.0  # -0.0 is 0
    if not odd.any():
        return [NumberStack(header, positions, x)]
    exact = ~odd.any(1)
    others = list(compress(positions, ~exact))
    texts = pa.concat_arrays([header.written(columns[n]) for n in others])
    numbers = [NumberStack(header, list(compress(positions, exact)), x[exact])] if exact.any() else []
    return [*numbers, TextStack(header, others, texts)]
