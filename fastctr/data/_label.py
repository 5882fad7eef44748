"""What a label's cell means."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ._arrow import Texts
from ._cells import FALSE, TRUE, among, canonical_texts, numbers, plain_numbers
from ._table import CellError, Rows, Table, folded

_NEGATIVES = 100
LabelKeys = str | int | Sequence[str | int] | None


@dataclass(frozen=True, kw_only=True)
class Label:
    """With `positive`, that value is 1 and any other is 0. With `regression`, a label is its number.

    Attributes:
        negatives: with `positive`, the other values that training met, if they were few
    """

    column: str
    positive: str | None
    regression: bool
    negatives: list[str] | None = None

    @classmethod
    def fit(cls, table: Table, column: str, positive: object, regression: bool) -> "Label":
        if table._sparse and column != "label":
            raise ValueError(f"a {table.layout['format']} row starts with its label, so name none")
        if positive is not None and regression:
            raise ValueError("a regression has no positive label")
        word = None if positive is None else canonical_texts([positive])[0]
        label, texts = cls(column=column, positive=word, regression=regression), table._counts(column).texts
        values = label.values(texts)
        if word is None:
            if not regression and {0, -1} <= set(plain_numbers(texts)):
                where = f"{table._source}: the label {column!r}"
                raise ValueError(f"{where} holds both -1 and 0: name the positive value, or mend the labels")
            return label
        if not values.any():
            raise label._never_positive(table, texts)
        others = texts.filter(values == 0)
        negatives = others.to_pylist() if len(others) <= _NEGATIVES else None
        return cls(column=column, positive=word, regression=False, negatives=negatives)

    def check(self, table: Table) -> None:
        """Labels that are spelt unlike those of training would all count as 0."""
        if self.positive is None or not len(table):
            return
        texts = table._counts(self.column).texts
        familiar = len(texts) == 1 if self.negatives is None else among(texts, self.negatives).all()
        if not self.values(texts).any() and not familiar:
            raise self._never_positive(table, texts)

    def values(self, texts: Texts) -> np.ndarray:
        if self.regression:
            found = numbers(texts)
            found[np.abs(found) >= 3e38] = np.nan
        elif self.positive is not None:
            found = np.where(among(texts, [""]), np.nan, among(texts, [self.positive]))
        else:
            x = plain_numbers(texts)
            found = np.select(
                [(x == 1) | among(texts, TRUE), (x == 0) | (x == -1) | among(texts, FALSE)], [1, 0], np.nan
            )
        if np.isnan(found).any():
            cell = texts[int(np.isnan(found).argmax())].as_py()
            wanted = "0/1, -1/1, true/false or yes/no: name the positive value, or ask for regression"
            problem = f"is {cell!r}, which is not {'a finite number' if self.regression else wanted}"
            raise CellError(self.column, cell, f"the label {self.column!r} {problem if cell else 'is empty'}")
        return found

    def summary(self) -> str:
        return "a number" if self.regression else f"positive: {self.positive or '1, true or yes'}"

    def _never_positive(self, table: Table, texts: Texts) -> ValueError:
        seen = ", ".join(sorted(texts[:1000].to_pylist())[:10])
        return ValueError(
            f"{table._source}: the label {self.column!r} is never {self.positive!r}. It holds {seen}"
        )


def label_columns(table: Table, keys: LabelKeys) -> list[str]:
    """By default there is one: `label`, or the first if there is no header."""
    if isinstance(keys, str) or not isinstance(keys, Sequence):
        return [_label_column(table, keys)]
    columns = list(map(table._name, keys))
    if not columns or len(set(columns)) < len(columns):
        raise ValueError(f"label must name one or more different columns, got {list(keys)!r}")
    return columns


def label_values(labels: Sequence[Label], rows: Rows) -> np.ndarray:
    """[rows], or for several labels, [rows, labels]."""
    found = []
    for label in labels:
        texts, places = rows.cells(label.column)
        found.append(label.values(texts)[places])
    return found[0] if len(found) == 1 else np.stack(found, 1)


def _label_column(table: Table, key: str | int | None) -> str:
    named = "label" in map(folded, table.columns)
    if key is None and not named and table.columns[0] != "c0":
        raise ValueError(f"name the label, one of the columns {', '.join(table.columns)}")
    return table._name(key if key is not None else "label" if named else 0)
