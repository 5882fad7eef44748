"""Builds fastctr._C, the CPU library, and where CUDA is at hand fastctr._cuda."""

import os
import platform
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

# Slowest first. Objects are linked in this order, so where several hold a copy of one inline function, the
# linker keeps a copy that all of its callers can run.
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
ISAS = {"baseline": ["-DFASTCTR_BASELINE"]}
if platform.machine() == "x86_64":
    ISAS |= {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}
    if os.environ.get("FASTCTR_AVX512_ON_AVX2") == "1":  # for tests: the 16-lane code on any AVX2 processor
        ISAS["avx512"] = AVX2
        BINDING.append("-DFASTCTR_AVX512_ON_AVX2")


def sources(pattern: str) -> list[str]:
    return sorted(str(path) for path in CSRC.glob(pattern))


class Build(cpp_extension.BuildExtension):
    """Gives each library its own objects, and compiles the CPU kernels once for each instruction set."""

    def build_extension(self, ext: Extension) -> None:
        shared = self.build_temp
        self.build_temp = os.path.join(shared, ext.name)
        if ext.name == "fastctr._C":
            ext.extra_objects = [obj for isa in ISAS for obj in self.compile_kernels(isa)]
        self.force = True  # ninja knows what is stale; setuptools sees neither headers nor kernels
        super().build_extension(ext)
        self.build_temp = shared

    def compile_kernels(self, isa: str) -> list[str]:
        return self.compiler.compile(
            [source for source in sources("cpu/*.cpp") if not source.endswith("isa.cpp")],
            output_dir=os.path.join(self.build_temp, isa),
            include_dirs=INCLUDE,
            extra_postargs=[*KERNEL, *ISAS[isa], f"-DFASTCTR_ISA={isa}"],
        )


def cpu_library() -> Extension:
    return cpp_extension.CppExtension(
        "fastctr._C",
        [*sources("module.cpp"), *sources("ops/*.cpp"), *sources("cpu/isa.cpp")],
        include_dirs=[pybind11.get_include(), *INCLUDE],
        extra_compile_args=[*BINDING, "-DFASTCTR_KEY=CPU", "-DFASTCTR_SCHEMAS"],
    )


setup(ext_modules=[cpu_library()], cmdclass={"build_ext": Build})
