"""Which CUDA library setup.py asks for, given a torch, an nvcc and some GPUs."""

import os
import re
import runpy
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[1]
KNOWN = {
    "12.0": (50, 60, 70, 75, 80, 86, 89, 90),
    "12.5": (50, 60, 70, 75, 80, 86, 89, 90),
    "12.6": (50, 60, 70, 75, 80, 86, 89, 90),
    "12.8": (50, 60, 70, 75, 80, 86, 89, 90, 100, 101, 120),
    "13.0": (75, 80, 86, 89, 90, 100, 110, 103, 120, 121),
}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Runs setup.py up to its call of `setup`, and gives each CUDA library's name and architectures."""

    def plan(release, listed="", gpus=(), required="", torch_cuda=None):
        nvcc = tmp_path / "bin" / "nvcc"
        nvcc.parent.mkdir(exist_ok=True)
        listing = " ".join(f"compute_{number}" for number in KNOWN[release])
        nvcc.write_text(f'#!/bin/sh\n[ $1 = --version ] && echo "release {release}," || echo {listing}\n')
        nvcc.chmod(0o755)
        options = {}
        monkeypatch.chdir(ROOT)
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        monkeypatch.setenv("FASTCTR_CUDA", required)
        monkeypatch.setattr("setuptools.setup", options.update)
        monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", str(tmp_path))
        monkeypatch.setattr(torch.version, "cuda", torch_cuda or release)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: gpus[index])
        runpy.run_path("setup.py")
        return {library.name: os.environ["TORCH_CUDA_ARCH_LIST"] for library in options["ext_modules"][1:]}

    return plan


@pytest.mark.parametrize(
    ("release", "choice", "expected"),
    [
        ("12.6", {}, "7.5;8.0;9.0+PTX"),
        ("12.8", {}, "7.5;8.0;9.0+PTX;10.0;12.0"),
        ("13.0", {}, "7.5;8.0;9.0+PTX;10.0;12.0"),
        ("12.6", {"listed": "5.2 6.0;7.0+PTX 7.5;9.0a;10.0+PTX"}, "7.5;9.0a;10.0+PTX"),
        ("12.6", {"listed": "Pascal;Volta;Ampere", "gpus": [(9, 0)]}, "Ampere"),
        ("12.6", {"gpus": [(8, 6), (7, 0), (8, 6)]}, "8.6+PTX"),
        ("13.0", {"gpus": [(6, 1), (12, 0)], "listed": "native"}, "12.0+PTX"),
        ("12.6", {"gpus": [(12, 0)]}, "9.0+PTX"),
        ("12.8", {"gpus": [(10, 3)]}, "10.0+PTX"),
    ],
)
def test_the_name_and_the_architectures(plan, release, choice, expected):
    assert plan(release, **choice) == {f"fastctr._cuda{release[:2]}": expected}


@pytest.mark.parametrize("choice", [{"listed": "6.0;7.0"}, {"gpus": [(7, 0)]}], ids=["listed", "visible"])
def test_old_architectures_alone_leave_the_cuda_library_out(plan, choice, capsys):
    assert plan("12.6", **choice) == {}
    assert "without the CUDA kernels, which need a GPU architecture of 7.5" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"FASTCTR_CUDA=1 needs a GPU architecture of 7\.5.*got .*7\.0"):
        plan("12.6", required="1", **choice)


@pytest.mark.parametrize(
    ("release", "torch_cuda", "need"),
    [
        ("12.0", "12.6", r"nvcc 12\.6 or later: \S+ is 12\.0"),
        ("12.5", "12.8", r"nvcc 12\.6 or later: \S+ is 12\.5"),
        ("12.5", "13.0", "nvcc 13, to match torch"),
        ("13.0", "12.8", "nvcc 12, to match torch"),
    ],
)
def test_an_unsuitable_nvcc_leaves_the_cuda_library_out(plan, release, torch_cuda, need, capsys):
    assert plan(release, torch_cuda=torch_cuda) == {}
    (message,) = capsys.readouterr().out.splitlines()
    assert re.match(f"fastctr: building without the CUDA kernels, which need {need}", message)
    with pytest.raises(SystemExit, match=f"FASTCTR_CUDA=1 needs {need}"):
        plan(release, torch_cuda=torch_cuda, required="1")


def test_nvcc_may_have_another_minor_version_than_torch(plan):
    assert list(plan("12.6", torch_cuda="12.8")) == ["fastctr._cuda12"]
