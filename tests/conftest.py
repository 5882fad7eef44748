"""Chooses the kernels under test.

--backend cpu    the CPU kernels, on every instruction set that this processor has
--backend cuda   the CUDA kernels, with tensors on the GPU
--backend simt   the CUDA kernels in the emulator, with tensors on the CPU: `kernel and not large` only
"""

import gc
import importlib
import os
import sys
from pathlib import Path

import pytest

# By default a tenth of the run goes on searching torch's and pytest's long-lived objects for cycles.
gc.set_threshold(50_000, 10, 100)
# Inductor's pool of workers would import torch again, for a handful of small kernels.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import torch  # noqa: E402

pytest.register_assert_rewrite("tests.support")

from tests.support.backend import Backend, allow_tf32  # noqa: E402

MARKERS = [
    "kernel: checks the values that kernels compute; what the sanitizers and the emulator run",
    "large: too much work for an emulator",
    "thorough: one more dtype or option of a kernel test; `make sanitize` and `make cuda-check` leave it out",
    "cpu_only: about the CPU library alone",
]


def pytest_addoption(parser):
    parser.addoption("--backend", choices=["cpu", "cuda", "simt"], default="cpu", help="the kernels to test")
    parser.addoption("--library-in", type=Path, help="import fastctr from this folder")


def _import_fastctr(folder):
    if folder is None:
        return importlib.import_module("fastctr")
    sys.path.insert(0, str(folder.resolve()))
    fastctr = importlib.import_module("fastctr")
    if not Path(fastctr._C.__file__).is_relative_to(folder.resolve()):
        raise pytest.UsageError(f"the library under test must be in {folder}, got {fastctr._C.__file__}")
    return fastctr


def _test_the_kernels_themselves():
    """A fallback to the reference would pass every test."""
    from fastctr.ops import _devices, _first_call

    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for gpu in gpus:
        if reason := _devices.obstacle(gpu):
            raise pytest.UsageError(reason)
    _first_call.PASSED_ARCHITECTURES |= {torch.cuda.get_device_capability(gpu) for gpu in gpus}


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    torch.set_num_threads(2)
    fastctr = _import_fastctr(config.getoption("library_in"))
    name = config.getoption("backend")
    if name == "cuda" and not (torch.cuda.is_available() and fastctr.build_info()["cuda"]):
        raise pytest.UsageError("--backend cuda needs a GPU, and fastctr built with its CUDA kernels")
    if name == "cuda":
        _test_the_kernels_themselves()
    if name == "simt":
        importlib.import_module("tests.simt.backend").load()


def pytest_report_header(config):
    fastctr = sys.modules["fastctr"]
    return f"fastctr: {config.getoption('backend')} backend, {fastctr._C.__file__}, {fastctr.build_info()}"


def _applies(item, backend):
    if backend != "cpu" and item.get_closest_marker("cpu_only"):
        return False
    if backend != "simt" or item.path.parent.name == "simt":
        return True
    return bool(item.get_closest_marker("kernel")) and not item.get_closest_marker("large")


def pytest_collection_modifyitems(config, items):
    backend = config.getoption("backend")
    config.hook.pytest_deselected(items=[item for item in items if not _applies(item, backend)])
    items[:] = [item for item in items if _applies(item, backend)]


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A fault on a GPU fails all later calls of its process. Ending an xdist worker starts a fresh one."""
    outcome = yield
    if item.config.getoption("backend") == "cuda" and hasattr(item.config, "workerinput"):
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
    return outcome


@pytest.fixture(scope="session")
def backend(pytestconfig):
    return Backend(pytestconfig.getoption("backend"))


@pytest.fixture
def device(backend):
    """Where a test puts its tensors. float32 is exact there, unless the test turns TF32 on."""
    with allow_tf32(False):
        yield backend.device


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def _seed():
    """torch.manual_seed would format a traceback for each kind of device that has not started."""
    torch.default_generator.manual_seed(0)
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(0)
