"""Encoded rows, mapped from disk, and their batches."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

INDEX = "encoded.json"  # written last
DTYPES = {"ids": np.int32, "values": np.float32, "dense": np.float32, "labels": np.float32}

# An epoch takes blocks of rows in a random order, and shuffles the rows of a window of blocks at a time.
# So only a window of the file need be in memory.
_BLOCK, _WINDOW = 1 << 10, 1 << 12


class Batch(NamedTuple):
    """A model's three inputs, and the labels [B] or [B,labels]. All but the int64 ids are float32 or None."""

    ids: Tensor
    values: Tensor | None
    dense: Tensor | None
    labels: Tensor | None


class Encoded:
    """Made by `Encoder.encode` or `open`.

    Attributes:
        labels: a read-only float32 array, or None if the rows were encoded without them
        unknown: for each field that met values outside its vocabulary, how many
    """

    def __init__(self, arrays: dict[str, np.ndarray], unknown: dict[str, int]) -> None:
        self._arrays, self.labels, self.unknown = arrays, arrays.get("labels"), unknown

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "Encoded":
        index = json.loads(Path(folder, INDEX).read_text(encoding="utf-8"))
        arrays = {}
        for name, width in index["widths"].items():
            shape = (index["rows"],) if (name, width) == ("labels", 1) else (index["rows"], width)
            if index["rows"]:
                arrays[name] = np.asarray(
                    np.memmap(Path(folder, f"{name}.bin"), DTYPES[name], "r", shape=shape)
                )
            else:
                arrays[name] = np.empty(shape, DTYPES[name])  # an empty file cannot be mapped
        return cls(arrays, index["unknown"])

    @classmethod
    def _write(cls, folder: Path, widths: dict[str, int], parts: Iterator["Encoded"]) -> "Encoded":
        """A file of raw rows for each array, and then the index."""
        rows, unknown = 0, Counter[str]()
        first = list(islice(parts, 1))  # rows that are refused at once leave the folder as it was
        folder.mkdir(parents=True, exist_ok=True)
        for name in (INDEX, *(f"{name}.bin" for name in DTYPES)):
            (folder / name).unlink(missing_ok=True)  # truncating a file would break a mapping of it
        with ExitStack() as stack:
            files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in widths}
            for part in chain(first, parts):
                for name, array in part._arrays.items():
                    files[name].write(array.data)
                rows += len(part)
                unknown.update(part.unknown)
        index = {"rows": rows, "widths": widths, "unknown": unknown}
        (folder / INDEX).write_text(json.dumps(index), encoding="utf-8")
        return cls.open(folder)

    def __len__(self) -> int:
        return len(self._arrays["ids"])

    def batches(
        self, batch_size: int, *, seed: int | None = None, rank: int = 0, world_size: int = 1
    ) -> Iterator[Batch]:
        """One pass over the rows: shuffled by `seed`, or with None, in order.

        `batch_size` counts the rows of all ranks. Each rank gets its share of every batch, which for the
        last may be no rows.
        """
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}")
        if not 0 <= rank < world_size:
            raise ValueError(f"rank must be at least 0 and below world_size {world_size}, got {rank}")
        return (self._take(np.array_split(rows, world_size)[rank]) for rows in self._order(batch_size, seed))

    def _order(self, batch_size: int, seed: int | None) -> Iterator[np.ndarray]:
        blocks = np.arange(0, len(self), _BLOCK)
        random = None if seed is None else np.random.default_rng(seed % 2**64)
        if random:
            random.shuffle(blocks)
        rows = blocks[:0]
        for first in range(0, len(blocks), _WINDOW):
            window = (blocks[first : first + _WINDOW, None] + np.arange(_BLOCK)).ravel()
            window = window[window < len(self)]
            if random:
                random.shuffle(window)
            rows = np.concatenate([rows, window])
            while len(rows) >= batch_size:
                yield rows[:batch_size]
                rows = rows[batch_size:]
        if len(rows):
            yield rows

    def _take(self, rows: np.ndarray) -> Batch:
        taken = {name: torch.from_numpy(array.take(rows, axis=0)) for name, array in self._arrays.items()}
        return Batch(taken["ids"].long(), taken.get("values"), taken.get("dense"), taken.get("labels"))
