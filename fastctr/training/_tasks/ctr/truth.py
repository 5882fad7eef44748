"""What the scores of some rows are judged by."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ....data import Encoder, Table
from ....data._label import label_values
from ....data._roles import group_ids, sample_weights
from ..._classes import has_nested_labels

_log = logging.getLogger("fastctr")


@dataclass(frozen=True)
class Truth:
    """Each row's label, or labels, and weight, as float64, and its group.

    With no `weights`, each row counts once.
    """

    labels: np.ndarray
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None

    @classmethod
    def of(cls, table: Table, encoder: Encoder, weight: str | None, group: str | None) -> "Truth":
        weights = None if weight is None else sample_weights(table, weight)
        if weights is not None and len(weights):
            if not weights.any():
                where = f"among the {len(table):,} rows of a split"
                raise ValueError(f"{table._source}: {where}, every weight in column {weight!r} is 0")
            weights = weights / weights.max()  # so that no sum overflows
        labels = [np.zeros(label_shape(0, len(encoder.labels)))]
        with table._locating():
            for rows in table._spelled_by(encoder._spelling)._rows():
                labels.append(label_values(encoder._labels, rows))
        return cls(np.concatenate(labels), weights, None if group is None else group_ids(table, group))

    @classmethod
    def open(cls, folder: Path) -> "Truth":
        return cls(**{path.stem: np.asarray(np.load(path, "r")) for path in folder.glob("*.npy")})

    def save(self, folder: Path) -> None:
        for name, array in vars(self).items():
            if array is not None:
                np.save(folder / f"{name}.npy", array)

    def take(self, rows: np.ndarray) -> "Truth":
        return Truth(**{name: array[rows] for name, array in vars(self).items() if array is not None})

    def for_each_label(self) -> list["Truth"]:
        return [self] if self.labels.ndim == 1 else [replace(self, labels=own) for own in self.labels.T]

    def mean_label(self) -> float:
        return float(np.average(self.labels, weights=self.weights))

    def before_sampling(self, negative_rate: float) -> "Truth":
        """Each negative also stands for those that were dropped."""
        if negative_rate == 1:
            return self
        stands_for = np.where(self.labels == 0, 1 / negative_rate, 1)
        return replace(self, weights=stands_for if self.weights is None else stands_for * self.weights)


def label_shape(rows: int, labels: int) -> tuple[int, ...]:
    """Of the labels of some rows, and of their outputs and scores."""
    return (rows,) if labels == 1 else (rows, labels)


def require_nested(kind: type, table: Table, truth: Truth, names: Sequence[str]) -> None:
    """If the class has `nested_labels`, raises at a row that has a label without the one before it."""
    if not has_nested_labels(kind) or len(names) == 1:
        return
    rows, earlier = np.nonzero(truth.labels[:, 1:] > truth.labels[:, :-1])
    if len(rows):
        first, second = names[earlier[0] : earlier[0] + 2]
        raise table._error(
            int(rows[0]),
            f"{second!r} is 1 where {first!r} is 0, and {kind.__name__} takes no conversion without a click. "
            "Name the click first among the labels, and mend or drop such rows",
        )


def if_present(table: Table, name: str | None, role: str) -> str | None:
    """Rows that are only judged need not have the columns of weights and groups that training had."""
    if name is None or table._has(name):
        return name
    outcome = "each of its rows counts once" if role == "weight" else "it has no gauc"
    _log.warning(f"{table._source} has no {role} column {name!r}, so {outcome}")
    return None
