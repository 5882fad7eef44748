"""Puts the emulated CUDA kernels in the place of the CPU kernels, for `pytest --backend simt`.

FASTCTR_SIMT_DEVICE names the device to start with. With FASTCTR_SIMT_LAUNCHES, each process leaves a list of
the kernels it launched in that folder.
"""

import atexit
import ctypes
import functools
import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from .build import build


class Device(NamedTuple):
    capability: int
    shared_bytes: int  # the most that a block can opt in to
    multiprocessors: int


# With few multiprocessors, a small batch already sends a block round its loop several times.
DEVICES = {
    "sm_75": Device(75, 64 << 10, 2),
    "sm_80": Device(80, 163 << 10, 3),
    "sm_86": Device(86, 99 << 10, 5),
    "sm_90": Device(90, 227 << 10, 132),
}


class Emulator:
    """A library of emulated kernels, and the device that they see."""

    def __init__(self, name: str) -> None:
        self.path = build(name)
        self.library = ctypes.CDLL(str(self.path))
        self._ordinals: dict[Device, int] = {}  # a launcher may cache what it learns of an ordinal
        start = os.environ.get("FASTCTR_SIMT_DEVICE", "sm_80")
        if start not in DEVICES:
            raise ValueError(f"FASTCTR_SIMT_DEVICE must be one of {list(DEVICES)}, got {start!r}")
        self._select(DEVICES[start])

    def _select(self, device: Device) -> None:
        self.device = device
        self.library.simt_set_device(self._ordinals.setdefault(device, len(self._ordinals)), *device)

    @contextmanager
    def emulate(self, device: str | Device) -> Iterator[None]:
        previous = self.device
        self._select(DEVICES[device] if isinstance(device, str) else device)
        try:
            yield
        finally:
            self._select(previous)

    def launches(self) -> dict[str, tuple[int, int]]:
        """For each kernel that has run, the most threads and the most shared memory that a block had."""
        found = {}
        report = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 3)
        self.library.simt_launches(report(lambda offset, *usage: found.update({offset: usage})))
        table = subprocess.check_output(["nm", "--defined-only", "--demangle", self.path], text=True)
        symbols = [line.split(" ", 2) for line in table.splitlines()]
        return {
            name: found[int(at, 16)] for at, kind, name in symbols if kind in "tTW" and int(at, 16) in found
        }


@functools.cache
def load() -> Emulator:
    import fastctr  # noqa: F401  (defines the schemas, and registers the kernels that are to be replaced)

    emulator = Emulator("kernels.so")  # torch warns once, on stderr, that a kernel is overridden
    if folder := os.environ.get("FASTCTR_SIMT_LAUNCHES"):
        atexit.register(
            lambda: Path(folder, f"{os.getpid()}.json").write_text(json.dumps(emulator.launches()))
        )
    return emulator
