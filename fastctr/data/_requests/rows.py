"""The rows of a request, as the kinds of column read them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from .._arrow import as_numpy
from .._table import Cells, Numbers, Rows
from .stacks import Stack

_FEW = 16  # rows, in which repeats are not worth finding


@dataclass(frozen=True)
class RequestRows(Rows):
    """A column of one cell serves every row."""

    source: str
    stacks: list[Stack]

    def stored(self, name: str) -> pa.Array:
        raise NotImplementedError("a request keeps its cells only in their one spelling")

    def cells(self, name: str) -> Cells:
        stack, n = self._find(name)
        if stack.size <= _FEW:
            return Cells(stack.column(n), self._places(stack))
        distinct = stack.column(n).dictionary_encode()
        return Cells(distinct.dictionary, as_numpy(distinct.indices))

    def numbers(self, name: str, missing: Sequence[str]) -> Numbers:
        stack, n = self._find(name)
        x, gone = stack.numbers(missing)
        return Numbers(x[n], gone[n], self._places(stack)) if n < len(x) else super().numbers(name, missing)

    def _find(self, name: str) -> tuple[Stack, int]:
        position = self.table._position(name)
        return next(
            (each, each.positions.index(position)) for each in self.stacks if position in each.positions
        )

    def _places(self, stack: Stack) -> np.ndarray:
        return self.picked if stack.size == len(self) else np.zeros(len(self), np.intp)
