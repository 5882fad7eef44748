"""What a request of raw rows costs beyond the model alone.

python -m benchmarks.request [--quick]

Each call gets new strings and numbers. Categories are drawn evenly from the vocabulary, which is the worst
case for the caches, and a fifth are unknown.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from fastctr.training import load, train

from ._table import Table

Columns = dict[str, list[Any]]
FIELDS = 39
LAYOUTS = {"39 categories": 0, "13 integers, 26 categories": 13}
CONTAINERS: dict[str, Callable[[Columns], Any]] = {
    "dict of lists": lambda columns: columns,
    "list of dicts": lambda columns: [
        dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
    ],
    "pandas": pd.DataFrame,
    "Arrow": pa.table,
}
RANDOM = np.random.default_rng(0)


def columns_of(codes: np.ndarray, integers: int) -> Columns:
    """A row for each row of `codes`. A fifth of the integers are missing."""
    columns: Columns = {}
    for n in range(FIELDS):
        if n < integers:
            counts = RANDOM.lognormal(2, 2, len(codes)).astype(int) - 1
            columns[f"i{n}"] = np.ma.array(counts, mask=RANDOM.random(len(codes)) < 0.2).tolist()
        else:
            columns[f"c{n}"] = [f"{code:08x}" for code in (codes[:, n] * 2654435761 % 2**32).tolist()]
    return columns


def trained(folder: str, values: int, integers: int) -> Any:
    """A model that knows those of so many values of each category that are in its training split."""
    codes = np.broadcast_to(np.arange(values)[:, None], (values, FIELDS))
    columns = columns_of(codes, integers)
    features = {"min_count": 1, "default": "categorical", "integer": list(columns)[:integers]}
    config = {"features": features, "training": {"epochs": 1}}
    labels = {"label": RANDOM.integers(2, size=values)}
    train(pa.table(columns | labels), model="fm", out=folder, config=config, quiet=True)
    return load(folder)


def timed(model: Any, request: Callable[[], Any], rounds: int) -> np.ndarray:
    """The seconds of the whole call and of the model alone, which take turns, as [rounds, 2]."""
    seconds = np.empty((rounds, 2))
    for n in range(rounds):
        inputs = {name: torch.from_numpy(array) for name, array in model.inputs(request()).items()}
        rows = request()
        start = time.perf_counter()
        model.predict(rows)
        middle = time.perf_counter()
        with torch.inference_mode():
            model.model(**inputs)
        seconds[n] = middle - start, time.perf_counter() - middle
    return seconds


def table_rows(layout: str, ids: int, rounds: int) -> Iterator[list[str]]:
    integers = LAYOUTS[layout]
    values = ids // (FIELDS - integers)
    with tempfile.TemporaryDirectory() as folder:
        model = trained(f"{folder}/model", values, integers)
    for name, container in CONTAINERS.items():
        cells = []
        for rows in (1, 500):

            def request(rows: int = rows, container: Callable[[Columns], Any] = container) -> Any:
                return container(columns_of(RANDOM.integers(values, size=(rows, FIELDS)), integers))

            whole, alone = 1000 * timed(model, request, rounds).min(0)
            cells.append(f"{whole - alone:.2f}")
        yield [layout, name, f"{sum(field.size for field in model.encoder.fields):,}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one round, on a small vocabulary")
    quick = parser.parse_args().quick
    sizes, rounds = ([4_000], 1) if quick else ([26_000, 2_600_000], 200)
    torch.set_num_threads(1)
    rows = [row for layout in LAYOUTS for ids in sizes for row in table_rows(layout, ids, rounds)]
    heading = ["columns", "rows as", "ids", "1 row, ms", "500 rows, ms"]
    Table(heading, rows, text_columns=2).report("request", save=not quick)


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # the requests hold unknown values on purpose
    main()
