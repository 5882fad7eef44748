"""`predict`: a score for each row."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._engine.types import Source
from .._extra import require_extra
from .load import load_for_one_call
from .output import is_parquet, table_writer


def predict(
    folder: str | os.PathLike[str],
    data: Source,
    *,
    out: str | os.PathLike[str] | None = None,
    keep: str | Sequence[str] = (),
    model: str | type | None = None,
    device: str | None = None,
    **reading: Any,
) -> np.ndarray:
    """A score for each row of files or rows in memory, in order: from a CTR model, a click's probability.

    A model of several labels gives [rows, labels].

    Args:
        out: a file to write, as CSV, TSV or Parquet according to its name. It has the column `score`, or
            for several labels, `score_click`, `score_buy` and so on.
        keep: columns of the data to write before the score, such as a request's id.
        model, reading: as in `evaluate`.
    """
    require_extra()
    from ...data._roles import kept_column

    keep = [keep] if isinstance(keep, str) else list(keep)
    if out is None:
        if keep:
            raise ValueError("keep names columns to write beside the scores, so it needs out")
        return load_for_one_call(folder, model=model, device=device).predict(data, **reading)
    with table_writer(out, data) as write:
        trained = load_for_one_call(folder, model=model, device=device)
        table = trained._read(data, reading)
        columns = {name: kept_column(table, name, is_parquet(out)) for name in map(table._name, keep)}
        names = trained._score_names()
        for name in columns.keys() & names:
            raise ValueError(f"the column {name!r} cannot be kept, since scores are written under that name")
        scores = trained._predict(table)
        write(columns | dict(zip(names, scores.reshape(-1, len(names)).T, strict=True)))
    return scores
