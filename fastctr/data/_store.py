"""A source's cells, in batches of rows. Each column of a batch is a dictionary of its distinct texts."""

import os
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Callable
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ._arrow import as_numpy, in_threads
from ._cells import trimmed

MAX_CELL_BYTES = 2 << 20
_BATCH_BYTES = 32 << 20  # for each hundred columns, up to 800: every column of a batch has a fixed cost


class Store:
    """The last batch stays in memory. The others go to a temporary file that has no name to leave behind.

    Attributes:
        starts: each batch's first row, and then the number of rows
        empty: for each batch, which rows have nothing in any cell
    """

    def __init__(self) -> None:
        self.starts, self.empty = [0], [np.zeros(0, bool)]
        self._pending: list[pa.Table] = []
        self._pending_bytes = self._rows = 0
        self._last: list[pa.Array] = []
        self._file: IO[bytes] | None = None
        self._spans: list[list[tuple[int, int]]] = []
        self._origins: list[tuple[int, Callable[[int], str]]] = []
        self._typed: list[Callable[[int], pa.ChunkedArray | None]] = []

    def begin(self, place: Callable[[int], str], typed: Callable[[int], pa.ChunkedArray | None]) -> None:
        """The next rows are those of one file or frame. The arguments are as a `Part` has them."""
        self._origins.append((self._rows, place))
        self._typed.append(typed)

    def add(self, rows: pa.Table) -> None:
        self._pending.append(rows)
        self._rows += len(rows)
        self._pending_bytes += rows.get_total_buffer_size()
        if self._pending_bytes >= _BATCH_BYTES * min(rows.num_columns // 100 + 1, 8):
            self.flush()

    def flush(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        if self._rows == self.starts[-1]:
            return
        self._spill()
        rows = pa.concat_tables(pending)
        self._last = in_threads(self._packed, rows.columns, len(rows))
        empty = np.ones(len(rows), bool)
        for column in self._last:
            if empty.any():
                empty &= pa.types.is_dictionary(column.type) and _blank(column)
        self.starts.append(self._rows)
        self.empty.append(empty)

    def column(self, batch: int, position: int) -> pa.Array:
        if batch == len(self._spans):
            return self._last[position]
        assert self._file
        stream = pa.ipc.open_stream(os.pread(self._file.fileno(), *self._spans[batch][position]))
        return stream.read_next_batch().column(0)

    def typed(self, position: int) -> pa.ChunkedArray | None:
        """A whole column in its sources' own type, if they all have the same."""
        parts = [part for typed in self._typed if (part := typed(position)) is not None]
        if len(parts) < len(self._typed) or len({part.type for part in parts}) > 1:
            return None
        return pa.chunked_array([chunk for part in parts for chunk in part.chunks], parts[0].type)

    def place(self, row: int) -> str:
        first, place = self._origins[bisect_right(self._origins, row, key=lambda origin: origin[0]) - 1]
        return place(row - first)

    def _packed(self, column: pa.ChunkedArray) -> pa.Array:
        if pa.types.is_nested(column.type):  # the entries of libFM
            return column.combine_chunks()
        chunks = column.dictionary_encode().chunks  # which share one dictionary
        places, texts = pa.concat_arrays([chunk.indices for chunk in chunks]), chunks[-1].dictionary
        if (long := as_numpy(pc.binary_length(texts)) > MAX_CELL_BYTES).any():
            row = self.starts[-1] + int(long[as_numpy(places)].argmax())
            raise ValueError(
                f"{self.place(row)}: a cell is longer than the limit of {MAX_CELL_BYTES >> 20} MiB"
            )
        narrow = places.cast(pa.int16()) if len(texts) < 2**15 else places
        return pa.DictionaryArray.from_arrays(narrow, trimmed(texts), safe=False)

    def _spill(self) -> None:
        if not self._last:
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="fastctr-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        spans = []
        for column in self._last:
            batch, start = pa.record_batch([column], ["cells"]), self._file.tell()
            with pa.ipc.new_stream(self._file, batch.schema) as stream:
                stream.write_batch(batch)
            spans.append((self._file.tell() - start, start))
        self._file.flush()
        self._spans.append(spans)


def _blank(column: pa.DictionaryArray) -> np.ndarray:
    return as_numpy(pc.equal(column.dictionary, ""))[as_numpy(column.indices)]
