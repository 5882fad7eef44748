from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ...models._field import Field
from .._arrow import Texts, as_numpy
from .._cells import JOINT, absent, items, plain_numbers
from .._table import CellError, Rows
from .base import Block, Column, Feature
from .numeric import LIMIT


@dataclass(kw_only=True)
class Vector(Feature):
    """Lists of numbers of one length, each place standardised, and with the mean for what is missing.

    They go in `dense`, or if `embedded`, each multiplies an embedding of its own in one field. Lists of whole
    numbers are `optional`: they are a multi-valued field too, and one of another length counts as missing.
    """

    kind = "vector"
    separator: str
    means: list[float]
    deviations: list[float]
    embedded: bool
    optional: bool = False

    @classmethod
    def recognises(cls, column: Column) -> bool:
        lengths, x = _sample(column)
        # Fractions in lists of many lengths may be few, as ratings are. If not, `fit` names an odd list.
        regular = np.bincount(lengths).max() > 0.9 * len(lengths) or len(np.unique(x)) > len(x) / 2
        return bool((x % 1).any() and regular)

    @classmethod
    def fits_beside_ids(cls, column: Column) -> bool:
        lengths, x = _sample(column)
        return bool(len(x) and 1 < lengths.min() == lengths.max())

    @classmethod
    def fit(cls, column: Column) -> "Vector":
        width = int(np.bincount(_sample(column)[0], minlength=2)[1:].argmax()) + 1
        feature = cls(
            name=column.name,
            separator=column.separator,
            means=[0.0] * width,
            deviations=[],
            embedded=not column.mlp,
            optional=column.twice,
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
        return (
            [Field(self.name + "[]" * self.optional, len(self.means), len(self.means))]
            if self.embedded
            else []
        )

    def list_sources(self) -> dict[str, dict[str, Any]]:
        length = None if self.optional else len(self.means)
        return {self.name: {"separator": self.separator, "length": length}}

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
        if bad.any() and not self.optional:
            problem = (
                f"the cell in column {self.name!r} is not a list of {width} finite numbers, as others are"
            )
            raise CellError(self.name, texts.filter(filled)[int(bad.argmax())].as_py(), problem)
        matrix = np.full((len(texts), width), np.nan)
        matrix[np.flatnonzero(filled)[~bad]] = x[~bad[owners]].reshape(-1, width)
        return matrix


def _sample(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """The lengths of some cells, and their numbers: none unless they are lists with nothing else."""
    texts = column.sample[:500]
    found, owners = items(texts, column.separator)
    lengths, x = np.bincount(owners), plain_numbers(found)
    listed = (lengths > 1) | as_numpy(pc.ends_with(texts, JOINT))
    numeric = listed.sum() > len(texts) / 2 and not (np.isnan(x) & ~absent(found, ())).any()
    return lengths, x[~np.isnan(x)] if numeric else x[:0]
