"""The test log loss of scikit-learn's logistic regression, on the splits of the `defaults` entries.

python -m benchmarks.accuracy.logistic FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import OneHotEncoder

from fastctr.data import Table, read

from .. import _table
from .ctr import SAMPLES, SEEDS

_STRENGTHS = (0.01, 0.03, 0.1, 0.3, 1.0)  # C, chosen on the validation rows
_COUNTS = {f"c{n}" for n in range(1, 14)}  # Criteo's, which are bucketed as its winners did


def cells(table: Table, name: str) -> list[str]:
    texts = table.column(name).tolist()
    if name not in _COUNTS:
        return texts
    return [f"b{int(np.log(int(x)) ** 2)}" if x and int(x) > 2 else x for x in texts]


def best_test_loss(table: Table, label: str, seed: int) -> float:
    names, parts = [name for name in table.columns if name not in (label, "id")], table.split(seed=seed)
    columns = [np.array([cells(part, name) for name in names]).T for part in parts]
    train, valid, test = map(OneHotEncoder(handle_unknown="ignore").fit(columns[0]).transform, columns)
    labels = [part.column(label).astype(int) for part in parts]
    models = [LogisticRegression(C=c, max_iter=2000).fit(train, labels[0]) for c in _STRENGTHS]
    best = min(models, key=lambda model: log_loss(labels[1], model.predict_proba(valid)))
    return log_loss(labels[2], best.predict_proba(test))


def measure(folder: Path) -> _table.Table:
    table = _table.Table(["file", "test log loss"])
    for path, label in SAMPLES.items():
        rows = read(folder / path)
        loss = np.mean([best_test_loss(rows, label or "c0", seed) for seed in SEEDS])
        table.rows.append([path, f"{loss:.4f}"])
    return table


if __name__ == "__main__":
    measure(Path(sys.argv[1])).report("logistic", save=True)
