"""Checks the CUDA kernels on a machine with no GPU.

nvcc      compiles every kernel for each architecture, lists its registers, and fails on a spill
emulate   runs the emulator's own tests, then the op suite on the emulator

With both, it also fails on a kernel that test_every_kernel.py never launched, or that any test launched past
its __launch_bounds__.
The nvcc stage needs no torch, and keeps its findings until a source or the compiler changes.
"""

import argparse
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STAGES = ("nvcc", "emulate")
FINDINGS = ROOT / "build/cuda-check"
CORES = len(os.sched_getaffinity(0))
JOBS = int(os.environ.get("MAX_JOBS") or CORES)

# Each architecture, and the PTX that it is assembled from. Making PTX is three quarters of nvcc's time, and
# no source tells sm_90 from sm_80.
ARCHITECTURES = {75: 75, 80: 80, 90: 80}

# What torch adds to every call of nvcc.
TORCH_FLAGS = [
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "--expt-relaxed-constexpr",
]

# What runs on each emulated device. sm_75 has the fallbacks, and sm_90 the most shared memory and blocks.
EVERY_KERNEL = "tests/cuda/test_every_kernel.py"
SUITES = [
    ("sm_90", [EVERY_KERNEL]),
    ("sm_80", ["tests/simt", "tests/cuda", "tests/ops", f"--ignore={EVERY_KERNEL}"]),
    ("sm_75", ["tests/ops/test_values.py::test_edge_shapes"]),
    ("sm_90", ["tests/ops/test_layouts.py::test_random_shapes_and_layouts"]),
]

NO_NVCC = """\
nvcc is not on PATH. Install the CUDA toolkit, or just its compiler from PyPI:
  pip install --target build/nvcc "cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.*"
  export PATH=$PWD/build/nvcc/nvidia/cu13/bin:$PATH"""

_USAGE = re.compile(
    r"Compiling entry function '(?P<name>\w+)' for 'sm_(?P<arch>\d+)'.*?"
    r"(?P<stack>\d+) bytes stack frame, "
    r"(?P<stores>\d+) bytes spill stores, (?P<loads>\d+) bytes spill loads.*?"
    r"Used (?P<registers>\d+) registers",
    re.S,
)
_ENTRY = re.compile(r"\.entry (\w+)")
_BOUND = re.compile(r"\.entry (\w+)\([^{]*?\.maxntid (\d+)")
_EMPTY = re.compile(r"\.entry (\w+)\([^{]*\{\s*ret;\s*\}")


@dataclass
class Kernel:
    registers: dict[int, int] = field(default_factory=dict)  # a thread, by architecture
    spills: list[int] = field(default_factory=list)  # the architectures on which it does
    stack_bytes: int = 0
    max_threads: int = 1024  # by its __launch_bounds__
    threads: int = 0  # this and the next: the most that a launch under emulation had
    shared_bytes: int = 0


Kernels = dict[str, Kernel]


def short_name(demangled: str) -> str:
    """The name and template arguments, on which nvcc and g++ agree."""
    name = re.sub(r"^void |\(anonymous namespace\)::|fastctr::(gpu::)?", "", demangled)
    depth = 0
    for end, char in enumerate(name):
        if char == "(" and depth == 0:
            return name[:end]
        depth += (char == "<") - (char == ">")
    return name


def _demangle(name: str) -> str:
    return short_name(subprocess.check_output(["c++filt", name], text=True).strip())


def compile_source(source: Path, architectures: Mapping[int, int] = ARCHITECTURES) -> Kernels:
    """Compiles a file with the flags of a real build, and reads off what its kernels need."""
    command = ["nvcc", "-std=c++20", *TORCH_FLAGS, f"-I{ROOT / 'csrc'}", "--Werror=all-warnings"]
    command += [f"-gencode=arch=compute_{ptx},code=sm_{arch}" for arch, ptx in architectures.items()]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*command, "--resource-usage", "--keep", "-c", source], cwd=folder, capture_output=True, text=True
        )
        ptx = "".join(path.read_text() for path in Path(folder).glob("*.ptx"))
    log = done.stdout + done.stderr
    if done.returncode:
        raise SystemExit(f"nvcc failed on {source}:\n{log}")
    usages, bounds = list(_USAGE.finditer(log)), dict(_BOUND.findall(ptx))
    if len(usages) != len(architectures) * len(set(_ENTRY.findall(ptx))):
        raise SystemExit(f"nvcc's account of {source} was not understood:\n{log}")
    kernels: Kernels = defaultdict(Kernel)
    for usage in usages:
        kernel, arch = kernels[usage["name"]], int(usage["arch"])
        kernel.registers[arch] = int(usage["registers"])
        kernel.stack_bytes = max(kernel.stack_bytes, int(usage["stack"]))
        kernel.max_threads = int(bounds.get(usage["name"], kernel.max_threads))
        if int(usage["stores"]) or int(usage["loads"]):
            kernel.spills.append(arch)
    empty = _EMPTY.findall(ptx)  # such a kernel is there to be asked for its attributes, not to be launched
    return {f"{source.stem}: {_demangle(name)}": k for name, k in kernels.items() if name not in empty}


def compile_all() -> Kernels:
    sources = sorted((ROOT / "csrc/cuda").rglob("*.cu"), key=lambda path: -path.stat().st_size)
    with ThreadPoolExecutor(JOBS) as pool:
        return dict(sorted(item for kernels in pool.map(compile_source, sources) for item in kernels.items()))


def compile_or_recall() -> Kernels:
    inputs = [Path(__file__), *sorted(ROOT.glob("csrc/api/*")), *sorted(ROOT.glob("csrc/cuda/**/*.*"))]
    digest = hashlib.sha256(subprocess.check_output(["nvcc", "--version"]))
    for path in inputs:
        digest.update(path.name.encode() + path.read_bytes())
    if not (findings := FINDINGS / f"{digest.hexdigest()}.json").exists():
        text = json.dumps({name: asdict(kernel) for name, kernel in compile_all().items()})
        FINDINGS.mkdir(parents=True, exist_ok=True)
        findings.write_text(text)
    return {
        name: Kernel(**kept | {"registers": {int(arch): count for arch, count in kept["registers"].items()}})
        for name, kept in json.loads(findings.read_text()).items()
    }


def run_suite(device: str, tests: list[str]) -> dict[str, list[tuple[int, int]]] | None:
    """The threads and the shared memory of each kernel's launches, or None if a test fails."""
    print(f"== the emulator, as {device}", flush=True)
    command = [sys.executable, "-m", "pytest", "-q", "--backend=simt", f"-n{CORES}", "--dist=worksteal"]
    launches = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "FASTCTR_SIMT_DEVICE": device,
            "FASTCTR_SIMT_LAUNCHES": folder,
            "OMP_WAIT_POLICY": "passive",
        }
        if subprocess.run(
            [*command, "-m", "not thorough", *tests], cwd=ROOT, env=os.environ | settings
        ).returncode:
            return None
        for path in Path(folder).iterdir():
            for name, usage in json.loads(path.read_text()).items():
                launches[short_name(name)].append(usage)
    return launches


def emulate(kernels: Kernels) -> list[str]:
    """Runs the suites, and gives the failures. Notes the launches of each kernel that the first one ran."""
    for number, (device, tests) in enumerate(SUITES):
        if (launches := run_suite(device, tests)) is None:
            return [f"the suite fails on the emulated {device}"]
        for name, kernel in kernels.items():
            if number == 0 or kernel.threads:
                usages = [(kernel.threads, kernel.shared_bytes), *launches.get(name.partition(": ")[2], [])]
                kernel.threads, kernel.shared_bytes = map(max, zip(*usages, strict=True))
    return []


def faults(kernels: Kernels, launched: bool) -> list[str]:
    found = []
    for name, kernel in kernels.items():
        found += [f"{name} spills registers on sm_{arch}" for arch in kernel.spills]
        if launched and not kernel.threads:
            found.append(f"{name} is never launched: add a shape for it to {EVERY_KERNEL}")
        if kernel.threads > kernel.max_threads:
            found.append(
                f"{name} is launched with {kernel.threads} threads, and bound to {kernel.max_threads}"
            )
        if kernel.threads * -(-max(kernel.registers.values()) // 8) * 8 > 65536:
            found.append(f"{name} needs more registers for {kernel.threads} threads than a block can have")
    return found


def print_table(kernels: Kernels) -> None:
    print("== registers a thread; bytes of stack; the most threads and bytes of shared memory in a launch")
    row = "{:>7}" * (len(ARCHITECTURES) + 1) + "{:>9}{:>8}  {}"
    print(row.format(*(f"sm_{arch}" for arch in ARCHITECTURES), "stack", "threads", "shared", "kernel"))
    for name, kernel in kernels.items():
        launch = (kernel.threads, kernel.shared_bytes) if kernel.threads else ("-", "-")
        print(
            row.format(*(kernel.registers[arch] for arch in ARCHITECTURES), kernel.stack_bytes, *launch, name)
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", nargs="?", choices=STAGES, help="run this stage alone")
    stage = parser.parse_args().stage
    start, kernels, failures = time.monotonic(), {}, []
    if stage != "emulate":
        if not shutil.which("nvcc"):
            raise SystemExit(NO_NVCC)
        print("== nvcc", flush=True)
        kernels = compile_or_recall()
        print(f"{len(kernels)} kernels in {time.monotonic() - start:.0f} s")
    if stage != "nvcc":
        failures = emulate(kernels)
    if kernels:
        print_table(kernels)
    failures += faults(kernels, launched=stage is None and not failures)
    if failures:
        raise SystemExit("\n".join(["cuda-check failed:", *failures]))
    print(f"cuda-check passed in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
