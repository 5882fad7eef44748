"""Compiles CUDA sources for the emulator with g++ and ninja, under build/simt."""

import fcntl
import os
import re
import subprocess
from pathlib import Path

import torch
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "simt"

_TORCH = " ".join(f"-isystem {path}" for path in cpp_extension.include_paths())
_SIMD = "-mavx2 -mfma -mf16c" if torch.backends.cpu.get_cpu_capability().startswith("AVX") else ""
_COMMON = "-std=c++20 -fPIC -fvisibility=hidden -fno-strict-aliasing -Wno-psabi"
_PATH = "-I../../tests/simt/include -I../../csrc"  # the stand-in for mma.h comes first
_EMULATED = f"{_SIMD} -g1"
_STABLE = f"{_TORCH} -DTORCH_TARGET_VERSION=0x020b000000000000 -DUSE_CUDA"

# emulator/memory.cpp receives the sanitizers' calls.
_KERNEL = (
    f"{_EMULATED} -x c++ -O1 -Werror=attributes -ftrivial-auto-var-init=pattern"
    " -fsanitize=thread,alignment,bounds -fno-sanitize-recover=all --param tsan-instrument-func-entry-exit=0"
)
_EMULATOR = f"{_EMULATED} {_STABLE} -O3 -fcf-protection=none -Wall -Wextra"
_BINDING = f"{_STABLE} -O0 -DFASTCTR_KEY=CPU"


def _ninja_file() -> str:
    lines = [
        "rule compile",
        f"  command = {os.environ.get('CXX', 'g++')} {_COMMON} {_PATH} $flags -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        "  deps = gcc",
        "rule link",
        f"  command = {os.environ.get('CXX', 'g++')} -shared -Wl,--no-undefined $in $flags -o $out",
    ]

    def edge(output: str, rule: str, inputs: str, flags: str) -> str:
        lines.extend([f"build {output}: {rule} {inputs}", f"  flags = {flags}"])
        return output

    def objects(pattern: str, flags: str, after: str = "") -> list[str]:
        paths = [path.relative_to(ROOT) for path in sorted(ROOT.glob(pattern))]
        return [edge(f"{path}.o", "compile", f"../../{path} {after}", flags) for path in paths]

    # Torch's headers are most of a binding's compile time.
    header = edge("op.h.gch", "compile", "../../csrc/ops/op.h", f"{_BINDING} -w -x c++-header")
    bindings = objects("csrc/ops/*.cpp", f"{_BINDING} -include op.h", f"| {header}")
    planted_op = objects("tests/simt/*.cpp", f"{_BINDING} -include op.h", f"| {header}")
    emulator = objects("tests/simt/emulator/*.cpp", _EMULATOR)
    wrapped = re.findall(r"^SIMT_WRAP\((\w+)\)", (ROOT / "tests/simt/emulator/tensors.cpp").read_text(), re.M)
    link = [f"-Wl,--wrap={name}" for name in wrapped]
    link += [f"-L{path}" for path in cpp_extension.library_paths()] + ["-ltorch_cpu"]

    # Where objects share an inline function, the linker keeps the first copy: one that is not instrumented.
    kernels, planted = objects("csrc/cuda/**/*.cu", _KERNEL), objects("tests/simt/*.cu", _KERNEL)
    edge("kernels.so", "link", " ".join(emulator + bindings + kernels), " ".join(link))
    edge(
        "planted.so",
        "link",
        " ".join([*emulator, "csrc/ops/op.cpp.o", *planted_op, *planted]),
        " ".join(link),
    )
    return "\n".join([*lines, ""])


def build(library: str) -> Path:
    """Bring kernels.so (the ops) or planted.so (the emulator's own tests) up to date, and give its path."""
    BUILD.mkdir(parents=True, exist_ok=True)
    with open(BUILD / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (BUILD / "build.ninja").write_text(_ninja_file())
        jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
        done = subprocess.run(["ninja", "-j", jobs, library], cwd=BUILD, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"the emulator's {library} did not build:\n{done.stdout}{done.stderr}")
    return BUILD / library
