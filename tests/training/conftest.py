import pytest

from fastctr.training import _train

from .clicks import rows, write


@pytest.fixture
def clicks(tmp_path, monkeypatch):
    """The log's path. Curves are not drawn, which would take longer than the run."""
    monkeypatch.setattr(_train, "draw_curves", lambda path, results: None)
    return write(tmp_path / "log.csv", rows())
