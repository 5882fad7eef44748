from dataclasses import dataclass

from .._table import Counts, Rows
from .base import Block, Column
from .tokens import Tokens


@dataclass(kw_only=True)
class Categorical(Tokens):
    """The token is the cell, and "" for an empty one."""

    kind = "categorical"

    @classmethod
    def fit(cls, column: Column) -> "Categorical":
        feature = cls(name=column.name, buckets=column.buckets)
        whole = column.buckets or column.counts.sum() == len(column.table)
        counts = Counts(column.texts, column.counts) if whole else column.table._counts(column.name)
        feature.learn(counts, column.options.min_count)
        return feature

    def encode(self, rows: Rows) -> Block:
        return self.one_each(rows.cells(self.name))
