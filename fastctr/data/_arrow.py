"""Arrow's functions on text, with NumPy's masks."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

TEXT = pa.large_string()
Texts: TypeAlias = pa.Array  # of TEXT, with "" for a missing cell and no nulls
_T = TypeVar("_T")
_R = TypeVar("_R")


def as_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def text(value: str) -> pa.Scalar:
    return pa.scalar(value, TEXT)


def matching(texts: Texts, pattern: str) -> np.ndarray:
    """Which texts match the RE2 pattern from end to end."""
    return as_numpy(pc.match_substring_regex(texts, f"(?s)^(?:{pattern})$"))


def rewritten(texts: Texts, chosen: np.ndarray, rewrite: Callable[[Texts], Texts]) -> Texts:
    if not chosen.any():
        return texts
    return pc.replace_with_mask(texts, pa.array(chosen), rewrite(texts.filter(chosen)))


def each(convert: Callable[..., str]) -> Callable[[pa.Array], Texts]:
    """A function of one value, as one of an array. A null gives ""."""
    return lambda array: pa.array(["" if x is None else convert(x) for x in array.to_pylist()], TEXT)


def in_threads(work: Callable[[_T], _R], columns: Iterable[_T], rows: int) -> list[_R]:
    """Arrow releases the GIL, so long columns gain from threads. More than four only add memory."""
    if rows < 10_000:
        return [work(column) for column in columns]
    with ThreadPoolExecutor(min(torch.get_num_threads(), 4)) as pool:
        return list(pool.map(work, columns))
