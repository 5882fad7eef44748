"""cuda-check reads nvcc's figures, and fails on what it says it does."""

import re
import shutil
from dataclasses import replace

import pytest
from torch.utils.cpp_extension import COMMON_NVCC_FLAGS

from tools import cuda_check
from tools.cuda_check import Kernel, compile_source, faults, short_name

# 1024 threads leave each 64 registers, too few for 100 values.
SOURCE = """
template <int Count>
__global__ void __launch_bounds__(Count == 100 ? 1024 : 128) hold(volatile float* data) {
  float values[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = data[i];
#pragma unroll
  for (int i = 0; i < Count; ++i) data[Count - i] = values[i];
}
__global__ void probe() {}
template __global__ void hold<4>(volatile float*);
template __global__ void hold<100>(volatile float*);
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_spill_fails(tmp_path):
    (tmp_path / "planted.cu").write_text(SOURCE)
    kernels = compile_source(tmp_path / "planted.cu", {80: 80, 90: 80})
    assert {name: kernel.max_threads for name, kernel in kernels.items()} == {
        "planted: hold<4>": 128,
        "planted: hold<100>": 1024,
    }
    assert 4 <= kernels["planted: hold<4>"].registers[80] <= 32
    assert sorted(faults(kernels, launched=False)) == [
        f"planted: hold<100> spills registers on sm_{arch}" for arch in (80, 90)
    ]


def test_the_flags_are_those_of_torch():
    assert cuda_check.TORCH_FLAGS == COMMON_NVCC_FLAGS


def test_no_source_tells_sm_90_from_sm_80():
    """Or the two could not share their PTX."""
    text = "".join(path.read_text() for path in cuda_check.ROOT.glob("csrc/cuda/**/*.*"))
    assert set(re.findall(r"__CUDA_ARCH__ *[<>=!]+ *\d+", text)) == {"__CUDA_ARCH__ >= 800"}


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_findings_are_kept_until_a_source_changes(tmp_path, monkeypatch):
    first, second = ({"kernel": Kernel(registers={80: count}, spills=[80])} for count in (32, 40))
    monkeypatch.setattr(cuda_check, "compile_all", iter([first, second]).__next__)
    monkeypatch.setattr(cuda_check, "ROOT", tmp_path)
    monkeypatch.setattr(cuda_check, "FINDINGS", tmp_path / "findings")
    (tmp_path / "csrc/cuda").mkdir(parents=True)
    for text, expected in [("old", first), ("old", first), ("new", second)]:
        (tmp_path / "csrc/cuda/tile.h").write_text(text)
        assert cuda_check.compile_or_recall() == expected


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"threads": 0}, "never launched"),
        ({"max_threads": 256}, "bound to 256"),
        ({"registers": {75: 128, 80: 129}}, "more registers"),
    ],
)
def test_a_launch_that_is_missing_or_impossible_fails(change, complaint):
    sound = Kernel(registers={75: 128, 80: 128}, max_threads=512, threads=512)
    assert faults({"kernel": sound}, launched=True) == []
    [found] = faults({"kernel": replace(sound, **change)}, launched=True)
    assert complaint in found


def test_short_name_keeps_what_tells_variants_apart():
    name = "void fastctr::gpu::(anonymous namespace)::sum<__half, (fastctr::Layout)1>(fastctr::Input, int)"
    assert short_name(name) == "sum<__half, (Layout)1>"
