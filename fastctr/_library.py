"""Loads the compiled libraries, which register the kernels with torch."""

import importlib
import importlib.util
import os
import warnings

import torch

try:
    _C = importlib.import_module("fastctr._C")
except ImportError as error:
    raise ImportError(
        f"fastctr's compiled CPU library did not load ({error}). To build it, run `make build` in the "
        "source folder, or `pip install .` there and import fastctr from another folder."
    ) from error


def _select_isa() -> None:
    name = os.environ.get("FASTCTR_ISA")
    if not name:
        return
    if name not in _C.usable_isas():
        raise ValueError(f"FASTCTR_ISA must be one of {_C.usable_isas()} on this processor, got {name!r}")
    _C.set_isa(name)


def _load_cuda() -> bool:
    spec = importlib.util.find_spec("fastctr._cuda")
    if spec is None or torch.version.cuda is None:
        return False
    try:
        torch.ops.load_library(spec.origin)
    except OSError as error:
        warnings.warn(
            f"fastctr's CUDA kernels did not load ({error.__cause__ or error}), so CUDA tensors run on the "
            "reference. To build them for this torch, install fastctr with --no-build-isolation.",
            stacklevel=2,
        )
        return False
    return True


_select_isa()
HAS_CUDA = _load_cuda()


def build_info() -> dict[str, object]:
    """The instruction set in use, those that were built and can run here, and whether CUDA kernels loaded."""
    return {"isa": _C.isa(), "built_isas": _C.built_isas(), "usable_isas": _C.usable_isas(), "cuda": HAS_CUDA}
