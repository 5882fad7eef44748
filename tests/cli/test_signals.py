"""Ctrl-C and SIGTERM on the command line."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import fastctr
from fastctr.cli import _train, main
from fastctr.training._engine.loop import Loop
from tests.support.probes import run_python
from tests.training.clicks import rows, write

COMMAND = ["train", "log.csv", "--model", "fm", "--label", "click", "--out", "out", "--quiet"]
STATUSES = [(signal.SIGINT, 130), (signal.SIGTERM, 143)]


@pytest.fixture(autouse=True)
def _as_in_a_terminal(tmp_path, monkeypatch):
    """A test run in the background ignores SIGINT, and so would the command."""
    monkeypatch.chdir(tmp_path)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(("number", "status"), STATUSES)
def test_a_signal_unwinds_a_run_and_leaves_nothing(number, status, tmp_path, monkeypatch, capsys):
    write(tmp_path / "log.csv", rows())
    handlers = signal.getsignal(number), sys.unraisablehook
    monkeypatch.setattr(Loop, "run", lambda self: signal.raise_signal(number))
    assert main(COMMAND) == status
    assert capsys.readouterr().err == ""
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]
    assert (signal.getsignal(number), sys.unraisablehook) == handlers


@pytest.mark.parametrize("error", [RuntimeError, ImportError, ValueError])
def test_an_interrupt_that_a_library_turns_into_an_error_is_still_one(error, monkeypatch, capsys):
    def run(args):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise error("interrupted") from None

    monkeypatch.setattr(_train, "run", run)
    assert main(COMMAND) == 130
    assert capsys.readouterr().err == ""


def test_a_signal_within_a_finaliser_is_not_lost(monkeypatch, capsys):
    class Finalised:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def run(args):
        Finalised()
        time.sleep(30)

    monkeypatch.setattr(_train, "run", run)
    assert main(COMMAND) == 143
    assert capsys.readouterr().err == ""


def test_the_command_runs_in_any_thread():
    statuses = []
    thread = threading.Thread(target=lambda: statuses.append(main(COMMAND)))
    thread.start()
    thread.join()
    assert statuses == [2]


@pytest.mark.parametrize(("number", "status"), STATUSES)
@pytest.mark.parametrize("start", [["-m", "fastctr"], ["bin/fastctr"]])
def test_a_signal_while_torch_is_imported_gives_no_traceback(start, number, status, tmp_path):
    (tmp_path / "torch.py").write_text(f"import signal\nsignal.raise_signal({int(number)})\n")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/fastctr").write_text("from fastctr.cli import main\nmain()\n")
    path = os.pathsep.join([str(tmp_path), str(Path(fastctr.__file__).parents[1])])
    done = subprocess.run(
        [sys.executable, *start, *COMMAND], env=os.environ | {"PYTHONPATH": path}, capture_output=True
    )
    assert (done.returncode, done.stderr) == (status, b"")


def test_importing_the_package_leaves_another_programs_handlers_alone():
    code = "import signal, fastctr.cli; print(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)"
    assert run_python(code) == "True"
