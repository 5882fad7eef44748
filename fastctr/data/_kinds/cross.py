from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._arrow import TEXT, as_numpy, text
from .._cells import JOINT
from .._table import Cells, Counts, Rows, Table
from .base import Block
from .bucketed import log_buckets
from .tokens import Tokens


@dataclass(kw_only=True)
class Cross(Tokens):
    """The columns' tokens, joined by U+001F. Those in `numbers` give "", "-", "0" or "b" + floor(2 ln x)."""

    kind = "cross"
    columns: list[str]
    numbers: list[str]
    missing: list[str]

    def count(self, table: Table) -> Counts:
        return Counts.merged([Counts.of_cells(self._cells(rows)) for rows in table._rows()])

    def encode(self, rows: Rows) -> Block:
        return self.one_each(self._cells(rows))

    def sources(self) -> list[str]:
        return self.columns

    def number_sources(self) -> list[str]:
        return self.numbers

    def _cells(self, rows: Rows) -> Cells:
        parts = []
        for name in self.columns:
            texts, places = self._buckets(rows, name) if name in self.numbers else rows.cells(name)
            parts.append(texts.take(places))
        joined = pc.binary_join_element_wise(*parts, text(JOINT)).dictionary_encode()
        return Cells(joined.dictionary, as_numpy(joined.indices))

    def _buckets(self, rows: Rows, name: str) -> Cells:
        x, _, places = rows.numbers(name, self.missing)
        positive = np.char.add("b", log_buckets(x).astype(str))
        tokens = np.select([x > 0, x < 0, x == 0], [positive, "-", "0"], "")
        return Cells(pa.array(tokens.tolist(), TEXT), places)
