"""Loads the compiled libraries, which register the kernels with torch."""

import ctypes
import importlib
import os
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import torch

try:
    _C = importlib.import_module("fastctr._C")
except ImportError as error:
    raise ImportError(
        f"fastctr's compiled CPU library did not load ({error}). To build it, run `make build` in the "
        "source folder, or `pip install .` there and import fastctr from another folder."
    ) from error

_FOLDER = Path(str(_C.__file__)).parent
_REBUILD = "install it again with --no-build-isolation and an nvcc that matches torch"


def _select_isa() -> None:
    name = os.environ.get("FASTCTR_ISA")
    if not name:
        return
    if name not in _C.usable_isas():
        raise ValueError(f"FASTCTR_ISA must be one of {_C.usable_isas()} on this processor, got {name!r}")
    _C.set_isa(name)


def _load_cuda() -> ctypes.CDLL | str:
    """The CUDA library, or else the reason that there is none.

    Its name ends with its major version of CUDA. Another runtime would load it, and misread its calls.
    """
    major = (torch.version.cuda or "").partition(".")[0]
    if not major:
        return f"torch {torch.__version__} was not built with CUDA"
    suffix = EXTENSION_SUFFIXES[0]
    paths = sorted(_FOLDER.glob(f"_cuda[0-9]*{suffix}"))
    built = {path.name.removeprefix("_cuda").removesuffix(suffix): path for path in paths}
    if not built:
        return f"it was built without them; {_REBUILD}"
    if major not in built:
        return f"they were built with CUDA {' and '.join(built)}, and torch has CUDA {major}; {_REBUILD}"
    try:
        return ctypes.CDLL(str(built[major]))
    except OSError as error:
        return f"they did not load ({error}); {_REBUILD}"


_select_isa()
_cuda = _load_cuda()


def cuda_obstacle(device: torch.device) -> str | None:
    """Why the CUDA kernels cannot run on a GPU, if they cannot."""
    if isinstance(_cuda, str):
        return _cuda
    if (device.index or 0) >= torch.cuda.device_count():  # a fake tensor's, as in an export
        return None
    _cuda.fastctr_device_obstacle.restype = ctypes.c_char_p
    with torch.cuda.device(device):
        complaint = _cuda.fastctr_device_obstacle()
    if complaint is None:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    advice = f"install it again with TORCH_CUDA_ARCH_LIST={major}.{minor}"
    if (major, minor) < (7, 5):
        advice = "they need sm_75 or later"
    return f"they have no code that sm_{major}{minor} can run ({complaint.decode()}); {advice}"


def build_info() -> dict[str, object]:
    """The instruction set in use, those that were built and can run here, and whether CUDA kernels loaded."""
    loaded = not isinstance(_cuda, str)
    return {"isa": _C.isa(), "built_isas": _C.built_isas(), "usable_isas": _C.usable_isas(), "cuda": loaded}
