"""Has the dispatch treat CPU tensors, and so the CPU's or the emulator's kernels, as those of a new GPU."""

import importlib

import torch

from fastctr.ops import _devices, _first_call


def fused_op(name):
    return importlib.import_module(f"fastctr.ops.{name}")._op


def as_on_an_untested_gpu(monkeypatch, backend, names):
    """No op among `names` has been checked yet, and whatever a check finds is forgotten afterwards."""
    monkeypatch.setattr(_first_call, "PASSED_ARCHITECTURES", frozenset())
    for name in names:
        monkeypatch.setattr(fused_op(name), "checked", set())
        monkeypatch.setattr(fused_op(name), "faulty", ())
    if backend.name != "cuda":
        monkeypatch.setattr(_devices, "on_host", lambda tensor: tensor.is_meta)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


def as_on_a_tested_gpu(monkeypatch, backend):
    """No first call's check runs."""
    if backend.name != "cuda":
        as_on_an_untested_gpu(monkeypatch, backend, [])
        monkeypatch.setattr(_first_call, "PASSED_ARCHITECTURES", frozenset({(8, 0)}))
