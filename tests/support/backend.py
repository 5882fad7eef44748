"""The kernels under test, and the switches that choose among their variants."""

import ctypes
import importlib
import platform
from contextlib import contextmanager
from dataclasses import dataclass

import torch

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_PERTURB = -6


def _library():
    """Imported late, since tests/conftest.py first chooses the copy of fastctr."""
    return importlib.import_module("fastctr._C")


@contextmanager
def _setting(get, put, value):
    previous = get()
    put(value)
    try:
        yield
    finally:
        put(previous)


def use_isa(name):
    return _setting(_library().isa, _library().set_isa, name)


def use_threads(count):
    return _setting(torch.get_num_threads, torch.set_num_threads, count)


def deterministic(enabled):
    return _setting(
        torch.are_deterministic_algorithms_enabled, torch._C._set_deterministic_algorithms, enabled
    )


@contextmanager
def allow_tf32(enabled):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    previous = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = enabled
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = previous


@contextmanager
def _malloc_gives_nan():
    """A recycled block may hold the last run's right answer, which would hide an element left unwritten."""
    if _GLIBC:
        _GLIBC.mallopt(_M_PERTURB, 0x100)  # new blocks get the complement of the low byte
    try:
        yield
    finally:
        if _GLIBC:
            _GLIBC.mallopt(_M_PERTURB, 0)


@dataclass(frozen=True)
class Variant:
    """One way to run the kernels: an instruction set on the CPU, TF32 or not on CUDA."""

    isa: str | None = None
    tf32: bool = False

    @contextmanager
    def active(self):
        with use_isa(self.isa or _library().isa()), allow_tf32(self.tf32), _malloc_gives_nan():
            yield

    def __str__(self):
        return self.isa or ("TF32 on" if self.tf32 else "TF32 off")


@dataclass(frozen=True)
class Backend:
    name: str

    @property
    def device(self):
        return torch.device("cuda", 0) if self.name == "cuda" else torch.device("cpu")

    def variants(self, dtype):
        if self.name == "cpu":
            return [Variant(isa) for isa in _library().usable_isas()]
        return [Variant(), Variant(tf32=True)] if dtype == torch.float32 else [Variant()]

    def coarsest(self, dtype):
        """A dtype with as few digits as any variant keeps of `dtype`. TF32 has those of float16."""
        return torch.float16 if any(variant.tf32 for variant in self.variants(dtype)) else dtype
