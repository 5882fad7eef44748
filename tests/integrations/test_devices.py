"""`accelerate` on a device where we have no kernels."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fastctr
from benchmarks.peer_models import EXAMPLES
from benchmarks.peers import load
from fastctr.ops import _devices

from .compare import assert_same, build, functions_run, output, runs_ours, swapped, twins


@pytest.fixture
def take_kernels_away(monkeypatch):
    """Makes the CPU such a device."""

    def take_away():
        monkeypatch.setattr(_devices, "_warned", set())
        monkeypatch.setattr(_devices, "on_host", lambda tensor: False)
        monkeypatch.setattr(_devices, "obstacle", lambda device: "fastctr has no kernels here")

    return take_away


@pytest.mark.parametrize("name", ["torchfm xDeepFM", "torchfm FM"], ids=["its own", "the model's"])
def test_a_layer_is_left_alone_by_the_device_of_the_parameters(name, take_kernels_away):
    take_kernels_away()
    with pytest.warns(UserWarning, match="found nothing to swap.*has no kernels here"):
        assert not swapped(fastctr.accelerate(build(name).model))


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_model_that_moves_there_later_runs_the_code_of_its_library(name, take_kernels_away):
    plain, fast = twins(name)
    assert runs_ours(fast)
    output(plain)  # so that batch norm has seen as much
    take_kernels_away()
    with pytest.warns(UserWarning, match="has no kernels here") as caught:
        entered = functions_run(lambda: output(fast))
    assert sum("has no kernels" in str(warning.message) for warning in caught) == 1
    assert not {swap.replacement.__code__ for swap in swapped(fast.model).values()} & entered
    assert_same(plain, fast, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["torchfm xDeepFM", "torchfm FFM", "deepctr-torch inner PNN"])
def test_compiled_there_it_runs_the_code_of_its_library(name, take_kernels_away):
    plain, fast = twins(name)
    take_kernels_away()
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="has no kernels here"):
        found = output(fast, torch.compile(fast.model, backend="eager"))
    assert torch.equal(found, output(plain))


@pytest.mark.filterwarnings("ignore:fastctr has no lazy kernels")
def test_on_a_real_device_of_that_kind():
    """Of those devices, "lazy" is the one that every build of torch has."""
    layer = load("torchfm.layer").FactorizationMachine()
    with FakeTensorMode():
        x = torch.empty(2, 3, 4, device="lazy")
        fastctr.accelerate(layer)
        assert fastctr.ops.bi_interaction.__code__ not in functions_run(lambda: layer(x))
        with pytest.warns(UserWarning, match="found nothing to swap.*no lazy kernels"):
            assert not swapped(fastctr.accelerate(layer, x))
