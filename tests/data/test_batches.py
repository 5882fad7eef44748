import numpy as np
import pandas as pd
import pytest
import torch

from fastctr.data import Encoded, Encoder, Features, _encoded, _encoder, _store, read
from fastctr.data._readers import frames


def numbered(count):
    """Each row's label is its number, and its one feature follows from that."""
    return read(pd.DataFrame({"label": np.arange(count), "a": np.arange(count) % 7}))


def encoded_rows(table, folder):
    encoder = Encoder.fit(numbered(7), features=Features(min_count=1), regression=True)
    return encoder.encode(table, folder)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    encoded_rows(numbered(101), folder)
    return Encoded.open(folder)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(_encoded, "_BLOCK", 4)
    monkeypatch.setattr(_encoded, "_WINDOW", 6)


def order(rows, batch_size=10, **options):
    return [batch.labels.tolist() for batch in rows.batches(batch_size, **options)]


def test_batches_keep_the_order_and_a_last_row_keeps_its_axis(rows):
    *_, last = rows.batches(10)
    assert np.concatenate(order(rows)).tolist() == rows.labels.tolist() == list(range(101))
    assert (last.ids.shape, last.ids.dtype, last.labels.shape) == ((1, 1), torch.int64, (1,))


@pytest.mark.parametrize("batch_size", [10, 60])
def test_a_shuffled_epoch_has_each_row_once(rows, batch_size):
    batches = order(rows, batch_size, seed=0)
    assert batches == order(rows, batch_size, seed=0) != order(rows, batch_size, seed=1)
    assert sorted(np.concatenate(batches)) == list(range(101))
    assert {len(batch) for batch in batches[:-1]} == {batch_size}
    assert max(batches[0]) > 24  # from beyond the file's first window
    assert all(b.ids.flatten().equal(b.labels.long() % 7 + 1) for b in rows.batches(batch_size, seed=0))


def test_ranks_share_each_batch(rows):
    shares = [order(rows, seed=3, rank=rank, world_size=3) for rank in range(3)]
    assert [a + b + c for a, b, c in zip(*shares, strict=True)] == order(rows, seed=3)
    assert shares[2][-1] == []
    with pytest.raises(ValueError, match="rank"):
        rows.batches(10, rank=1)
    with pytest.raises(ValueError, match="batch_size"):
        rows.batches(0)


def test_a_table_is_streamed_in_stretches_to_a_mapped_file(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "ROWS", 2048)
    monkeypatch.setattr(_store, "_BATCH_BYTES", 100_000)
    monkeypatch.setattr(_encoder, "_CELLS", 1000)
    table = numbered(20_000)
    for part in (table.split()[0], table.split(ordered=True)[2]):
        encoded = encoded_rows(part, tmp_path)
        batch = next(encoded.batches(len(part)))
        assert batch.labels.tolist() == part.column("label").astype(float).tolist()
        assert batch.ids.flatten().equal(batch.labels.long() % 7 + 1)
        assert isinstance(encoded.labels.base, np.memmap)


def test_no_rows(file, tmp_path):
    encoded = encoded_rows(read(file("label,a\n")), tmp_path)
    assert (len(encoded), len(encoded.labels), list(encoded.batches(4))) == (0, 0, [])
