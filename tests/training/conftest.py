import pytest

from fastctr.training._commands import run

from .clicks import rows, write


@pytest.fixture
def clicks(tmp_path, monkeypatch):
    """The log's path. Curves are not drawn, which would take longer than the run."""
    monkeypatch.setattr(run, "draw_curves", lambda path, results: None)
    return write(tmp_path / "log.csv", rows())
