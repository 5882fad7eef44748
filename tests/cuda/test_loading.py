"""A CUDA library that does not suit the torch or the card is left unused, with one warning."""

import functools
import warnings
from importlib.machinery import EXTENSION_SUFFIXES
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fastctr
from fastctr import _C, _library
from fastctr.ops import _devices
from tests.support.gpu import fused_op
from tests.support.probes import kernels_called


@pytest.fixture(autouse=True)
def _nothing_is_known(monkeypatch):
    monkeypatch.setattr(_devices, "_warned", set())
    monkeypatch.setattr(_devices, "obstacle", functools.cache(_devices.obstacle.__wrapped__))


def call_on(*devices):
    """The kernels that a call reaches on each device, and the warnings that come."""
    # A CPU build of torch cannot index even a fake CUDA tensor, as the reference would.
    reference = mock.patch.object(fused_op("bi_interaction"), "reference", lambda x: x)
    with (
        reference,
        FakeTensorMode(),
        warnings.catch_warnings(record=True) as caught,
        kernels_called() as names,
    ):
        warnings.simplefilter("always")
        for device in devices:
            fastctr.ops.bi_interaction(torch.empty(2, 3, 4, device=device))
    return names, [str(warning.message) for warning in caught if "fastctr" in str(warning.message)]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("built", "torch_has", "complaint"),
    [
        ([13], "12.8", "built with CUDA 13, and torch has CUDA 12"),
        ([12], "13.0", "built with CUDA 12, and torch has CUDA 13"),
        ([12, 13], "12.8", "did not load ("),
        ([], "12.8", "built without them"),
        ([13], None, "was not built with CUDA"),
    ],
)
def test_a_library_that_does_not_suit_torch(tmp_path, monkeypatch, built, torch_has, complaint):
    for major in built:
        (tmp_path / f"_cuda{major}{EXTENSION_SUFFIXES[0]}").write_bytes(b"no library")
    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error")  # the import is silent, for those who never use a GPU
        patch.setattr(_library, "_FOLDER", tmp_path)
        patch.setattr(torch.version, "cuda", torch_has)
        monkeypatch.setattr(_library, "_cuda", _library._load_cuda())
    assert not fastctr.build_info()["cuda"]
    names, [warning] = call_on("cuda:0", "cuda:1", "cuda:0")
    assert names == set()
    assert complaint in warning


@pytest.mark.cpu_only
def test_the_library_of_the_same_major_version_is_the_one_that_loads(tmp_path, monkeypatch):
    (tmp_path / f"_cuda12{EXTENSION_SUFFIXES[0]}").write_bytes(b"no library")
    (suitable := tmp_path / f"_cuda13{EXTENSION_SUFFIXES[0]}").symlink_to(_C.__file__)  # any that loads
    monkeypatch.setattr(_library, "_FOLDER", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    assert _library._load_cuda()._name == str(suitable)


@pytest.mark.kernel
def test_a_card_that_the_library_has_no_code_for(backend, monkeypatch):
    if backend.name != "simt":
        pytest.skip("needs --backend simt")
    from tests.simt.backend import DEVICES, Device, load

    emulator, cards = load(), [Device(70, 96 << 10, 2), Device(70, 96 << 10, 4), DEVICES["sm_80"]]
    monkeypatch.setattr(_library, "_cuda", emulator.library)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "device", lambda device: emulator.emulate(cards[device.index]))
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda gpu: divmod(cards[gpu.index].capability, 10)
    )
    names, [warning] = call_on("cuda:0", "cuda:1", "cuda:0")
    assert names == set()
    assert "no code that sm_70 can run (no kernel image is available" in warning
    assert call_on("cuda:2") == ({"bi_interaction"}, [])
    assert call_on("cuda:3") == ({"bi_interaction"}, []), "an export for another machine"


@pytest.mark.cpu_only
def test_compiled_code_takes_the_reference_and_warns_too(monkeypatch):
    monkeypatch.setattr(_devices, "on_host", lambda tensor: False)
    monkeypatch.setattr(_devices, "obstacle", lambda device: "fastctr has no kernels here")
    torch.compiler.reset()
    compiled = torch.compile(fastctr.nn.BiInteraction(), fullgraph=True, backend="eager")
    x = torch.randn(2, 3, 4)
    with pytest.warns(UserWarning, match="has no kernels here"), kernels_called() as names:
        assert torch.equal(compiled(x), fastctr.reference.bi_interaction(x))
    assert names == set()
