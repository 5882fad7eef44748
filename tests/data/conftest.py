import gzip

import pytest

from fastctr.data import Encoder, Features


@pytest.fixture
def file(tmp_path):
    """Writes text or bytes, as they are, and gives the path."""

    def write(content, name="rows.csv"):
        path, raw = tmp_path / name, content.encode() if isinstance(content, str) else content
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(raw) if name.endswith(".gz") else raw)
        return path

    return write


@pytest.fixture
def encode(tmp_path):
    """Gives all of a table's rows as one batch."""

    def run(encoder, table, **options):
        encoded = encoder.encode(table, tmp_path / "encoded", **options)
        return next(encoded.batches(len(encoded)))

    return run


@pytest.fixture
def fit():
    def run(table, **features):
        return Encoder.fit(table, features=Features(**{"min_count": 1, **features}))

    return run
