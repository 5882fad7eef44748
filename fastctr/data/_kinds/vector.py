from dataclasses import dataclass

import numpy as np

from ...models._field import Field
from .._arrow import Texts
from .._cells import absent, items, plain_numbers
from .._table import CellError, Rows
from .base import Block, Column, Feature
from .numeric import LIMIT


@dataclass(kw_only=True)
class Vector(Feature):
    """Lists of numbers of one length, each place standardised, and with the mean for what is missing.

    They go in `dense`, or if `embedded`, each multiplies an embedding of its own in one field.
    """

    kind = "vector"
    separator: str
    means: list[float]
    deviations: list[float]
    embedded: bool

    @classmethod
    def recognises(cls, column: Column) -> bool:
        found, owners = items(column.sample[:500], column.separator)
        lengths, x = np.bincount(owners), plain_numbers(found)
        if lengths.min() < 2 or lengths.min() < lengths.max() or (np.isnan(x) & ~absent(found, ())).any():
            return False
        x = x[~np.isnan(x)]
        # Whole numbers are ids, unless some are below -1 or there are too few to tell the places apart.
        return bool((x % 1).any() or (x < -1).any() or len(np.unique(x)) < max(3, lengths[0]))

    @classmethod
    def fit(cls, column: Column) -> "Vector":
        width = len(items(column.sample[:1], column.separator)[0]) or 1
        feature = cls(
            name=column.name,
            separator=column.separator,
            means=[0.0] * width,
            deviations=[],
            embedded=not column.mlp,
        )
        step = len(column.texts) * width // 2_000_000 + 1
        x = np.ma.masked_invalid(feature._matrix(column.texts[::step]))
        means = np.ma.average(x, 0, column.counts[::step])
        deviations = np.ma.sqrt(np.ma.average((x - means) ** 2, 0, column.counts[::step])).filled(0)
        feature.means = np.ma.filled(means, 0).tolist()
        feature.deviations = np.where(deviations > 1e-9 * np.abs(feature.means), deviations, 1).tolist()
        return feature

    def encode(self, rows: Rows) -> Block:
        texts, places = rows.cells(self.name)
        x = np.nan_to_num((self._matrix(texts) - self.means) / self.deviations).clip(-LIMIT, LIMIT)
        if not self.embedded:
            return Block(dense=x.astype(np.float32)[places])
        width = len(self.means)
        # Past 16 places, the field's sum grows no larger, so that it does not drown the other fields.
        values = (x * min(1, (16 / width) ** 0.5)).astype(np.float32)[places]
        return Block(np.broadcast_to(np.arange(width), values.shape), values)

    def fields(self) -> list[Field]:
        return [Field(self.name, len(self.means), len(self.means))] if self.embedded else []

    def num_dense(self) -> int:
        return 0 if self.embedded else len(self.means)

    def weighted(self) -> bool:
        return self.embedded

    def summary(self) -> str:
        return f"{len(self.means)} numbers, {'embedded' if self.embedded else 'dense'}"

    def _matrix(self, texts: Texts) -> np.ndarray:
        filled, width = ~absent(texts, ()), len(self.means)
        found, owners = items(texts.filter(filled), self.separator)
        x, bad = plain_numbers(found), np.bincount(owners) != width
        bad[owners[np.isnan(x)][~absent(found.filter(np.isnan(x)), ())]] = True
        if bad.any():
            problem = (
                f"the cell in column {self.name!r} is not a list of {width} finite numbers, as others are"
            )
            raise CellError(self.name, texts.filter(filled)[int(bad.argmax())].as_py(), problem)
        matrix = np.full((len(texts), width), np.nan)
        matrix[filled] = x.reshape(-1, width)
        return matrix
