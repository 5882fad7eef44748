"""The emulator's fragment layouts are those of CuTe, NVIDIA's own account of the tensor cores."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from .build import ROOT

CUTE = ROOT / "build/cutlass/cutlass_library/source/include"


def cuda_headers() -> list[str]:
    """The folders that nvcc would search."""
    plan = subprocess.run(["nvcc", "--dryrun", "-c", "any.cu"], capture_output=True, text=True, check=True)
    lines = [line for line in plan.stderr.splitlines() if re.match(r"#\$ (SYSTEM_)?INCLUDES=", line)]
    return re.findall(r'"(?:-I)?(/[^"]+)"', " ".join(lines))


def test_fragment_layouts_agree_with_cute(tmp_path: Path) -> None:
    if not (CUTE.is_dir() and shutil.which("nvcc")) and not os.environ.get("FASTCTR_REQUIRE_CUTE"):
        pytest.skip("needs nvcc's headers, and CuTe's from `make cute`")
    here = Path(__file__).parent
    includes = [f"-I{folder}" for folder in (here / "emulator", CUTE, *cuda_headers())]
    program = tmp_path / "layouts"
    compiler = os.environ.get("CXX", "g++")
    subprocess.run([compiler, "-std=c++17", *includes, here / "cute/layouts.cpp", "-o", program], check=True)
    assert subprocess.check_output([program], text=True) == "0 of 2176\n"
