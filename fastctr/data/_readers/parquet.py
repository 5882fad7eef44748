"""Parquet."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from .._arrow import Texts
from .._format_1 import parquet_text, whole_float32_text
from .part import Options, Part
from .typed import ROWS, arrow_text

_BATCH_BYTES = 32 << 20


def read_parquet(path: Path, options: Options) -> Part:
    from pyarrow import parquet

    exceptions = {1: parquet_text, 2: whole_float32_text}.get(options.spelling)

    @contextmanager
    def opened() -> Iterator[parquet.ParquetFile]:
        with open(path, "rb") as file:
            try:
                yield parquet.ParquetFile(file, pre_buffer=False)
            except (pa.ArrowException, OSError) as error:
                raise ValueError(f"{path} cannot be read as Parquet: {error}") from None

    def batches() -> Iterator[list[Texts]]:
        with opened() as file:
            groups = [file.metadata.row_group(n) for n in range(file.num_row_groups)]
            row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
            rows = min(ROWS, _BATCH_BYTES // (row_bytes + 16 * len(names)) + 1)
            for batch in file.iter_batches(rows):
                yield [arrow_text(cells, exceptions) for cells in batch.columns]

    def typed(position: int) -> pa.ChunkedArray:
        with opened() as file:
            return file.read([names[position]]).column(0)

    with opened() as file:
        names = file.schema_arrow.names
    return Part(str(path), names, len(names), batches(), {"format": "parquet"}, typed=typed)
