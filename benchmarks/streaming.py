"""Peak memory of training on a large Criteo-shaped file, and a batch's loading against a DeepFM step.

python -m benchmarks.streaming [--rows N] [--folder SCRATCH] [--quick]

Needs Linux, and about 900 bytes of disk for each row.
"""

import argparse
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.nn import functional

from fastctr import Field
from fastctr.data import Encoded
from fastctr.models import DeepFM
from fastctr.training import LazyAdam, load, train

from ._table import Table

BATCH, STEPS, WARM_UP = 4096, 40, 5
# The largest value of each count, and the number of values of each category, as in Criteo's Kaggle file.
COUNTS = [5775, 257675, 65535, 969, 23159456, 431037, 56311, 6047, 29019, 11, 231, 4008, 7393]
CATEGORIES = [
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
]  # fmt: skip


def generate(path: Path, rows: int) -> None:
    """Tabs and no header: a label, 13 integers and 26 hex strings. 14% of the cells are empty."""
    random, digits = np.random.default_rng(0), np.frombuffer(b"0123456789abcdef", np.uint8)
    powers, shifts = 10 ** np.arange(8, dtype=np.uint32)[::-1, None], np.arange(0, 32, 4, np.uint32)[:, None]
    with path.open("wb") as file:
        for start in range(0, rows, 20_000):
            count = min(20_000, rows - start)
            cells = np.zeros((40, 9, count), np.uint8)  # eight characters and a tab; zeros are left out
            cells[:, 8], cells[-1, 8] = ord("\t"), ord("\n")
            for column, size in enumerate(COUNTS + CATEGORIES, 1):
                if column <= len(COUNTS):  # log-normal
                    counts = (size ** np.minimum(1, random.normal(0.25, 0.13, count))).astype(np.uint32)
                    text = digits.take(counts // powers % 10) * ((counts >= powers) | (powers == 1))
                else:  # Zipf's law
                    ranks = ((size + 1) ** random.random(count)).astype(np.uint32)
                    text = digits.take((ranks * np.uint32(2654435761)) >> shifts & 15)
                cells[column, :8] = text * (random.random(count) > 0.14)
            cells[0, 0] = ord("0") + (random.random(count) < 0.15 + 0.2 * (ranks % 2))
            file.write(cells.reshape(-1, count).T.tobytes().replace(b"\0", b""))


def anonymous_memory() -> int:
    """Resident bytes that no file backs."""
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


@contextmanager
def sampled_memory() -> Iterator[list[int]]:
    samples, done = [anonymous_memory()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(anonymous_memory())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield samples
    finally:
        done.set()
        watcher.join()


def loading_share(fields: list[Field], rows: Encoded) -> float:
    """Time to get a shuffled batch over time to learn from it with sparse updates, the quicker kind."""
    model = DeepFM(fields, sparse=True)
    optimizer = LazyAdam(model.parameters())
    start = time.thread_time()
    count = sum(1 for _ in rows.batches(BATCH, seed=0))  # a whole epoch, with its shuffling
    loading = (time.thread_time() - start) / count
    steps = []
    for ids, values, _, labels in islice(rows.batches(BATCH, seed=0), WARM_UP + STEPS):
        start = time.thread_time()
        optimizer.zero_grad()
        functional.binary_cross_entropy_with_logits(model(ids, values), labels).backward()
        optimizer.step()
        steps.append(time.thread_time() - start)
    return loading / float(np.median(steps[-STEPS:]))


def measure(count: int, scratch: str | None) -> list[str]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        data, out = Path(folder, "clicks.txt"), Path(folder, "model")
        generate(data, count)
        config = {"model": {"sparse": True}, "training": {"batch_size": BATCH}}
        # Training deletes its encoded rows when it ends. The spy keeps them mapped, to time their loading.
        spy = mock.patch.object(Encoded, "batches", autospec=True, side_effect=Encoded.batches)
        with sampled_memory() as samples, spy as batches:
            train(data, model="FM", out=out, label="c0", epochs=1, device="cpu", config=config)
        rows = max((call.args[0] for call in batches.call_args_list), key=len)
        fields = load(out).encoder.fields
        sizes = [f"{size / 1e9:.2f} GB" for size in (data.stat().st_size, max(samples))]
        return [
            f"{count:,}",
            f"{sum(f.size for f in fields):,}",
            *sizes,
            f"{loading_share(fields, rows):.1%}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, help="default: 10 million")
    parser.add_argument("--folder", help="for the generated file and the model (default: a temporary one)")
    parser.add_argument("--quick", action="store_true", help="500 rows")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    row = measure(500 if args.quick else args.rows or 10_000_000, args.folder)
    heading = ["rows", "ids", "file", "peak memory", "loading, as a share of a step"]
    Table(heading, [row], text_columns=0).report("streaming", save=not args.quick and not args.rows)


if __name__ == "__main__":
    main()
