import os
import subprocess
import sys
from pathlib import Path

import pytest

from fastctr.bench import _mkl
from fastctr.bench._report import setting

ASK = "import ctypes; c = ctypes.CDLL(None); print(c.mkl_serv_intel_cpu_true(), c.mkl_serv_cpuiszen())"


@pytest.fixture
def restarts(monkeypatch):
    """The environments that the program would restart in, on an AMD processor."""
    found = []
    monkeypatch.setattr(_mkl, "_is_held_back", lambda: True)
    monkeypatch.setattr(os, "execve", lambda _, __, environment: found.append(environment))
    monkeypatch.setenv("LD_PRELOAD", "")
    return found


def test_the_restarted_program_answers_for_mkl(restarts, monkeypatch):
    assert _mkl.mkl_setting() == "stock"
    _mkl.restart_with_fast_mkl()
    [environment] = restarts
    descriptor = int(Path(environment["LD_PRELOAD"]).name)
    answers = subprocess.check_output(
        [sys.executable, "-c", ASK], env=environment, close_fds=False, text=True
    )
    os.close(descriptor)
    assert answers.split() == ["1", "0"]

    monkeypatch.setattr(os, "environ", environment)
    _mkl.restart_with_fast_mkl()
    assert len(restarts) == 1
    assert environment["LD_PRELOAD"] == ""


def test_without_a_compiler_it_says_so_and_goes_on(restarts, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    _mkl.restart_with_fast_mkl()
    assert not restarts
    assert "needs a C compiler" in capsys.readouterr().err


def test_other_processors_are_left_alone(restarts, monkeypatch):
    monkeypatch.setattr(_mkl, "_is_held_back", lambda: False)
    _mkl.restart_with_fast_mkl()
    assert not restarts
    assert _mkl.mkl_setting() is None


def test_a_report_says_how_mkl_was_set():
    machine = {
        "processor": "EPYC",
        "device": "cpu",
        "isa": "avx2",
        "threads": 1,
        "dtype": "float32",
        "torch": "2.13",
    }
    assert (
        setting(machine | {"mkl": "fast"}) == "EPYC, avx2, 1 thread, MKL's fast kernels, float32, torch 2.13"
    )
