"""Loading the compiled library, and choosing its instruction set."""

import platform
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastctr
from fastctr import _C, _library
from tests.support.backend import use_isa
from tests.support.case import draw
from tests.support.probes import run_python
from tests.support.shapes import DTYPES, FEW, MANY, ROWS, configure

pytestmark = pytest.mark.cpu_only

ON_X86_LINUX = sys.platform == "linux" and platform.machine() == "x86_64"


def test_import_is_light_and_obeys_the_isa_variable():
    code = "import sys, fastctr; print(fastctr.build_info()['isa'], *sys.modules)"
    isa, *modules = run_python(code, FASTCTR_ISA="baseline").split()
    assert isa == "baseline"
    assert not {"torch._dynamo", "matplotlib", "onnx", "fastctr.bench"} & set(modules)


def test_an_unknown_isa_is_an_error(monkeypatch):
    monkeypatch.setenv("FASTCTR_ISA", "sse9")
    with pytest.raises(ValueError, match=r"FASTCTR_ISA must be one of \['baseline'.*got 'sse9'"):
        runpy.run_path(_library.__file__)
    with pytest.raises(ValueError, match="cannot run sse9"):
        _C.set_isa("sse9")


@pytest.mark.parametrize("isa", _C.usable_isas())
def test_build_info(isa):
    with use_isa(isa):
        info = fastctr.build_info()
    assert info["isa"] == isa
    assert info["usable_isas"] == info["built_isas"][: len(info["usable_isas"])]


@pytest.mark.skipif(not ON_X86_LINUX, reason="reads the flags of an x86 processor from /proc")
def test_the_usable_isas_are_those_of_the_processor():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma"}
    needs = {
        "baseline": set(),
        "avx2": avx2,
        "avx512": avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    }
    assert _C.usable_isas() == [isa for isa in needs if needs[isa] <= flags]


def test_a_missing_library_says_how_to_build_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastctr._C", None)
    with pytest.raises(ImportError, match=r"library did not load.*make build"):
        runpy.run_path(_library.__file__)


def _symbols(library, kind):
    listing = subprocess.check_output(["nm", "--dynamic", "--demangle", kind, library], text=True)
    return {line[19:] for line in listing.splitlines()}


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF symbols")
def test_only_the_stable_abi_of_torch_is_used():
    """So that the same binary loads after torch is upgraded."""
    needed = _symbols(_C.__file__, "--undefined-only")
    assert "aoti_torch_empty_strided" in needed
    assert [name for name in needed if any(space in name for space in ("at::", "c10::", "torch::"))] == []


_ON_AN_OLD_PROCESSOR = """
import torch, fastctr
from fastctr._catalog import CATALOG
from torch.utils._pytree import tree_leaves

for name, arguments in torch.load({path!r}):
    results = tree_leaves(CATALOG[name].op(**arguments))
    torch.autograd.backward(results, results)
print(fastctr.build_info()["usable_isas"], fastctr.build_info()["isa"])
"""


@pytest.mark.skipif(not (ON_X86_LINUX and shutil.which("qemu-x86_64")), reason="needs qemu-x86_64")
def test_a_processor_without_avx_runs_the_baseline(tmp_path):
    """An AVX instruction in a static initialiser, or in an inline function that builds share, is fatal."""
    cases = [
        draw(row, configure(row, size), dtype) for row in ROWS for size in (FEW, MANY) for dtype in DTYPES
    ]
    calls = [(c.row.name, c.arguments(dict(zip(c.differentiable, c.leaves(), strict=True)))) for c in cases]
    torch.save(calls, path := str(tmp_path / "calls.pt"))
    launcher = ["qemu-x86_64", "-cpu", "Nehalem"]
    assert (
        run_python(_ON_AN_OLD_PROCESSOR.format(path=path), launcher, FASTCTR_ISA="")
        == "['baseline'] baseline"
    )
