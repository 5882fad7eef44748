from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._arrow import TEXT, Texts, as_numpy, text
from .._cells import JOINT, absent, numbers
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

    def _cells(self, rows: Rows) -> Cells:
        parts = []
        for name in self.columns:
            texts, places = rows.cells(name)
            parts.append((self._buckets(texts) if name in self.numbers else texts).take(places))
        joined = pc.binary_join_element_wise(*parts, text(JOINT)).dictionary_encode()
        return Cells(joined.dictionary, as_numpy(joined.indices))

    def _buckets(self, texts: Texts) -> Texts:
        x = np.where(absent(texts, self.missing), np.nan, numbers(texts))
        positive = np.char.add("b", log_buckets(x).astype(str))
        return pa.array(np.select([x > 0, x < 0, x == 0], [positive, "-", "0"], "").tolist(), TEXT)
