"""Builds fastctr._C, the CPU library, and where CUDA is at hand fastctr._cuda12 or fastctr._cuda13."""

import os
import platform
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension

CSRC = Path("csrc")
INCLUDE = [str(CSRC.resolve())]
STABLE_ABI = ["-DTORCH_TARGET_VERSION=0x020b000000000000"]
CXX = ["-std=c++20", "-g0", "-fvisibility=hidden", *STABLE_ABI]
BINDING = [*CXX, "-O1"]  # checks and allocation only, where a higher level buys nothing but build time
KERNEL = [*CXX, "-O2", "-ffp-contract=fast", "-fno-wrapv", "-Wno-psabi"]
BINDING_HEADERS = ["torch/csrc/stable/library.h", "torch/csrc/stable/tensor.h"]
KERNEL_HEADERS = ["algorithm", "atomic", "cmath", "functional", "numeric", "string", "vector"]

# Slowest first. Objects are linked in this order, so where several hold a copy of one inline function, the
# linker keeps a copy that all of its callers can run.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
ISAS = {"baseline": ["-DFASTCTR_BASELINE"]}
if platform.machine() == "x86_64":
    KERNEL_HEADERS.append("immintrin.h")
    ISAS |= {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}
    if os.environ.get("FASTCTR_AVX512_ON_AVX2") == "1":  # for tests: the 16-lane code on any AVX2 processor
        ISAS["avx512"] = AVX2
        BINDING.append("-DFASTCTR_AVX512_ON_AVX2")

SANITIZED = os.environ.get("FASTCTR_SANITIZE") == "1"  # for `make sanitize`
if SANITIZED:
    SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]
    BINDING += [*SANITIZE, "-O0"]
    # In unrolled tiles these checks take five times as long to compile, and ASan sees the access anyway.
    COSTLY = ["-fno-sanitize=pointer-overflow,object-size,null", "-fno-sanitize-address-use-after-scope"]
    OUT_OF_LINE = "--param=asan-instrumentation-with-call-threshold=0"  # halves the compile time
    KERNEL += [*SANITIZE, *COSTLY, OUT_OF_LINE, "-Og", "-DFASTCTR_SANITIZE"]

OLDEST_NVCC = (12, 6)  # the oldest that torch 2.11 is built with, and what `make cuda12-check` tests

# GPU architectures, as (major, minor). The PTX of 9.0 serves the later cards that have no code of their own.
OLDEST_GPU = (7, 5)
OLDER_GPU_NAMES = ("Kepler", "Maxwell", "Pascal", "Volta")  # which TORCH_CUDA_ARCH_LIST takes too
DEFAULT_GPUS = {(7, 5): "7.5", (8, 0): "8.0", (9, 0): "9.0+PTX", (10, 0): "10.0", (12, 0): "12.0"}


def sources(pattern: str) -> list[str]:
    return sorted(str(path) for path in CSRC.glob(pattern))


# The rest of csrc/cpu is compiled for each instruction set.
COMPILED_ONCE = [str(CSRC / name) for name in ("module.cpp", "cpu/common/isa.cpp", "cpu/common/routes.cpp")]


class Build(cpp_extension.BuildExtension):
    """Gives each library its own objects, and compiles the CPU kernels once for each instruction set."""

    command_name = "build_ext"  # the name under which setuptools looks up its options

    def run(self) -> None:
        self.precompile = self.inplace or SANITIZED  # an install does without, which suits compiler caches
        super().run()

    def build_extension(self, ext: Extension) -> None:
        shared = self.build_temp
        self.build_temp = os.path.join(shared, ext.name)
        if ext.name == "fastctr._C":
            ext.extra_objects = self.compile_cpu_parts()
        self.force = True  # ninja knows what is stale; setuptools sees neither headers nor kernels
        super().build_extension(ext)
        self.build_temp = shared

    def compile_cpu_parts(self) -> list[str]:
        flags = [*BINDING, "-DFASTCTR_KEY=CPU", "-DFASTCTR_SCHEMAS"]
        include = [*INCLUDE, *cpp_extension.include_paths()]
        objects = self.compile_part("ops", sources("ops/*.cpp"), include, flags, BINDING_HEADERS)
        kernels = [source for source in sources("cpu/**/*.cpp") if source not in COMPILED_ONCE]
        for isa in ISAS:
            flags = [*KERNEL, *ISAS[isa], f"-DFASTCTR_ISA={isa}"]
            objects += self.compile_part(isa, kernels, INCLUDE, flags, KERNEL_HEADERS)
        return objects

    def compile_part(
        self, name: str, files: list[str], include: list[str], flags: list[str], headers: list[str]
    ) -> list[str]:
        """Compiles files with one set of flags. `headers` are slow ones, not ours, that all of them read."""
        folder = Path(self.build_temp, name).resolve()
        if self.precompile:
            header = folder / "precompiled" / "headers.hpp"
            text = "".join(f"#include <{path}>\n" for path in headers)
            if not header.exists() or header.read_text() != text:
                header.parent.mkdir(parents=True, exist_ok=True)
                header.write_text(text)
            self.compiler.src_extensions = [*self.compiler.src_extensions, header.suffix]
            [compiled] = self.compiler.compile(
                [str(header)], str(header.parent), include_dirs=include, extra_postargs=flags
            )
            if not (link := Path(f"{header}.gch")).is_symlink():
                link.symlink_to(compiled)
            flags = [*flags, "-include", str(header)]
        return self.compiler.compile(files, str(folder), include_dirs=include, extra_postargs=flags)


def cpu_library() -> Extension:
    # Only module.cpp knows of Python. With this variable, tools/wheels.py compiles it for another version.
    other_python = os.environ.get("FASTCTR_PYTHON_INCLUDE")
    include = [*filter(None, [other_python]), pybind11.get_include(), *INCLUDE]
    library = cpp_extension.CppExtension(
        "fastctr._C", COMPILED_ONCE, include_dirs=include, extra_compile_args=BINDING
    )
    library.libraries.remove("torch_python")  # whose interface is not stable, and which nothing here calls
    return library


def is_too_old(architecture: str) -> bool:
    if number := re.match(r"(\d+)\.(\d+)", architecture):
        return (int(number[1]), int(number[2])) < OLDEST_GPU
    return architecture.startswith(OLDER_GPU_NAMES)


def wanted_architectures(nvcc: Path) -> list[str]:
    """The entries of TORCH_CUDA_ARCH_LIST, else those for the visible GPUs, else the default ones."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    if listed and listed != ["native"]:
        return listed
    listing = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True)
    known = {divmod(int(number), 10) for number in re.findall(r"compute_(\d+)", listing)}
    if not torch.cuda.is_available():
        return [entry for gpu, entry in DEFAULT_GPUS.items() if gpu in known]
    visible = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    # A card that nvcc does not know runs the PTX of the latest generation that it does.
    generations = [gpu for gpu in known if gpu[1] == 0]
    nearest = {
        gpu if gpu in known else max((g for g in generations if g < gpu), default=gpu) for gpu in visible
    }
    return [f"{major}.{minor}+PTX" for major, minor in sorted(nearest)]


def cuda_architectures(nvcc: Path) -> list[str]:
    wanted = wanted_architectures(nvcc)
    if too_old := [entry for entry in wanted if is_too_old(entry)]:
        print(f"fastctr: leaving out the GPU architectures below 7.5: {', '.join(too_old)}")
    return [entry for entry in wanted if entry not in too_old]


def nvcc_release(nvcc: Path) -> tuple[int, int] | None:
    release = re.search(r"release (\d+)\.(\d+)", subprocess.check_output([nvcc, "--version"], text=True))
    return (int(release[1]), int(release[2])) if release else None


def cuda_obstacle() -> str | None:
    """What the CUDA library needs and lacks. An isolated build's torch need not suit the user's nvcc."""
    home = cpp_extension.CUDA_HOME  # None unless torch has CUDA
    if home is None or not (nvcc := Path(home, "bin", "nvcc")).exists():
        return (
            "a CUDA build of torch, and nvcc on PATH or in CUDA_HOME/bin: "
            f"got torch {torch.__version__} and CUDA_HOME={home}"
        )
    major, release = int(torch.version.cuda.partition(".")[0]), nvcc_release(nvcc)
    if release is None or release[0] != major:
        return f"nvcc {major}, to match torch {torch.__version__}: {nvcc} is another version"
    if release < OLDEST_NVCC:
        return f"nvcc {OLDEST_NVCC[0]}.{OLDEST_NVCC[1]} or later: {nvcc} is {release[0]}.{release[1]}"
    if all(map(is_too_old, wanted := wanted_architectures(nvcc))):
        return f"a GPU architecture of 7.5 or later: got {', '.join(wanted)}"
    return None


def cuda_libraries() -> list[Extension]:
    choice = os.environ.get("FASTCTR_CUDA")
    if choice == "0":
        return []
    if choice and choice != "1":
        raise SystemExit(f"FASTCTR_CUDA must be 0 or 1, got {choice!r}")
    if obstacle := cuda_obstacle():
        if choice:
            raise SystemExit(f"FASTCTR_CUDA=1 needs {obstacle}")
        print(f"fastctr: building without the CUDA kernels, which need {obstacle}")
        return []
    nvcc = Path(cpp_extension.CUDA_HOME, "bin", "nvcc")
    os.environ["TORCH_CUDA_ARCH_LIST"] = ";".join(cuda_architectures(nvcc))
    flags = {
        "cxx": [*BINDING, "-DFASTCTR_KEY=CUDA", "-DUSE_CUDA"],
        "nvcc": ["-std=c++20", "-O2", "-Xcompiler=-fvisibility=hidden", *STABLE_ABI],
    }
    files = [*sources("cuda/**/*.cu"), *sources("ops/*.cpp")]
    name = f"fastctr._cuda{torch.version.cuda.partition('.')[0]}"  # only a torch with that version loads it
    cuda = cpp_extension.CUDAExtension(name, files, include_dirs=INCLUDE, extra_compile_args=flags)
    cuda.libraries.remove("cudart")  # torch_cuda brings it, and not every nvcc has one where torch looks
    cuda.libraries.remove("torch_python")
    return [cuda]


# An editable install would compile in a temporary folder, and the next build would start again from nothing.
OBJECTS = f"build/temp.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"

setup(
    ext_modules=[cpu_library(), *cuda_libraries()],
    cmdclass={"build_ext": Build},
    options={"build_ext": {"build_temp": OBJECTS}},
)
