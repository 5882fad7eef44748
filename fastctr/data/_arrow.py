"""Arrow's functions on text, with NumPy's masks."""

import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

TEXT = pa.large_string()
Texts: TypeAlias = pa.Array  # of TEXT, with "" for a missing cell and no nulls
_FEW = 64  # texts, which Python's `re` matches in less time than RE2 takes to compile a pattern
_T = TypeVar("_T")
_R = TypeVar("_R")


def as_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


@lru_cache
def text(value: str) -> pa.Scalar:
    return pa.scalar(value, TEXT)


def utf8(texts: Texts) -> tuple[bytes, np.ndarray]:
    """The bytes of all the texts, and where each starts in them and the last ends."""
    if not len(texts):
        return b"", np.zeros(1, np.int64)
    _, offsets, content = (texts if texts.type == TEXT else texts.cast(TEXT)).buffers()
    bounds = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    first, last = bounds.item(0), bounds.item(-1)
    return bytes(memoryview(content or b"")[first:last]), bounds - first if first else bounds


def all_but(characters: str) -> bytes:
    """A set of bytes for `holding`."""
    return bytes(chr(byte) not in characters for byte in range(256))


def holding(content: bytes, bounds: np.ndarray, wanted: bytes) -> np.ndarray:
    """Which texts, as `utf8` gives them, hold a byte of that set. It is far quicker than a pattern."""
    marks = content.translate(wanted)
    if 1 not in marks:
        return np.zeros(len(bounds) - 1, bool)
    found = np.logical_or.reduceat(np.frombuffer(marks + b"\0", bool), bounds)
    return found[:-1] & (bounds[1:] > bounds[:-1])  # for an empty text, reduceat gives the next byte


def kept(cells: pa.Array, chosen: np.ndarray) -> pa.Array:
    return cells if chosen.all() else cells.filter(pa.array(chosen))


def matching(texts: Texts, pattern: str) -> np.ndarray:
    """Which texts match the RE2 pattern from end to end."""
    return as_numpy(pc.match_substring_regex(texts, f"(?s)^(?:{pattern})$"))


def starting(texts: Texts, pattern: str) -> np.ndarray:
    """Which texts start with a match. Python's `re` may find more: its classes and its $ are wider."""
    if len(texts) > _FEW:
        return as_numpy(pc.match_substring_regex(texts, f"(?s)^(?:{pattern})"))
    match = re.compile(f"(?s){pattern}").match
    return np.array([match(cell) is not None for cell in texts.to_pylist()], bool)


def rewritten(texts: Texts, chosen: np.ndarray, rewrite: Callable[[Texts], Texts]) -> Texts:
    if not chosen.any():
        return texts
    if chosen.all():
        return rewrite(texts)
    return pc.replace_with_mask(texts, pa.array(chosen), rewrite(texts.filter(chosen)))


def each(convert: Callable[..., str]) -> Callable[[pa.Array], Texts]:
    """A function of one value, as one of an array. A null gives ""."""
    return lambda array: pa.array(["" if x is None else convert(x) for x in array.to_pylist()], TEXT)


def in_threads(work: Callable[[_T], _R], columns: Iterable[_T], rows: int) -> list[_R]:
    """Arrow releases the GIL, so long columns gain from threads. More than four only add memory."""
    if rows < 10_000 or torch.get_num_threads() == 1:
        return [work(column) for column in columns]
    with ThreadPoolExecutor(min(torch.get_num_threads(), 4)) as pool:
        return list(pool.map(work, columns))
