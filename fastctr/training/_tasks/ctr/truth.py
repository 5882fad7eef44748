"""What the scores of some rows are judged by."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ....data import Encoder, Table
from ....data._roles import group_ids, sample_weights

_log = logging.getLogger("fastctr")


@dataclass(frozen=True)
class Truth:
    """Each row's label and weight, as float64, and its group. With no `weights`, each row counts once."""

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
        labels = [np.zeros(0)]
        with table._locating():
            for rows in table._spelled_by(encoder._spelling)._rows():
                texts, places = rows.cells(encoder.label)
                labels.append(encoder._label.values(texts)[places])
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

    def mean_label(self) -> float:
        return float(np.average(self.labels, weights=self.weights))

    def before_sampling(self, negative_rate: float) -> "Truth":
        """Each negative also stands for those that were dropped."""
        if negative_rate == 1:
            return self
        stands_for = np.where(self.labels == 0, 1 / negative_rate, 1)
        return replace(self, weights=stands_for if self.weights is None else stands_for * self.weights)


def if_present(table: Table, name: str | None, role: str) -> str | None:
    """Rows that are only judged need not have the columns of weights and groups that training had."""
    if name is None or table._has(name):
        return name
    outcome = "each of its rows counts once" if role == "weight" else "it has no gauc"
    _log.warning(f"{table._source} has no {role} column {name!r}, so {outcome}")
    return None
