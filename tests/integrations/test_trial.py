"""`accelerate(model, example_inputs)` keeps the swaps that gain, and leaves no other trace."""

import copy
import logging
import time

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fastctr
from benchmarks.peer_models import EXAMPLES
from benchmarks.peers import load
from fastctr.bench import _measure
from tests.support.probes import kernels_called

from .compare import assert_same, build, runs_ours, swapped, twins


@pytest.fixture
def verdict(monkeypatch):
    """Has each race run its contenders once, and report the seconds that are put in this dict."""
    seconds = {"plain": 2.0, "swapped": 1.0}

    def race(steps, device, rounds, turn):
        for step in steps.values():
            step()
        return seconds

    monkeypatch.setattr(_measure, "race", race)
    return seconds


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        layers = load("torchfm.layer")
        self.pairs, self.pooled = layers.InnerProductNetwork(), layers.FactorizationMachine()
        self.unused = layers.CrossNetwork(4, 2)

    def forward(self, x):
        return self.pairs(x).sum(1, keepdim=True) + self.pooled(x=x)


@pytest.mark.parametrize("before", [lambda model: model, fastctr.accelerate], ids=["plain", "accelerated"])
def test_by_the_clock_only_the_layer_that_gains_is_swapped(monkeypatch, caplog, before):
    """The one gains tens of times at this shape, and the other is made slow."""
    pool = fastctr.ops.bi_interaction
    monkeypatch.setattr(fastctr.ops, "bi_interaction", lambda x: time.sleep(0.1) or pool(x))
    model = before(TwoLayers())
    with caplog.at_level(logging.INFO, "fastctr"):
        assert fastctr.accelerate(model, torch.randn(256, 39, 16)) is model
    assert list(swapped(model)) == ["pairs"]
    assert caplog.messages[-2].startswith(
        "left pooled (FactorizationMachine): it gains nothing on the example: "
    )
    assert caplog.messages[-1] == "left unused (CrossNetwork): the example never reaches it"


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_trial_leaves_nothing_but_the_swaps(name, verdict, float64):
    (plain, expected), tried = twins(name), build(name)
    generator = torch.get_rng_state()
    fastctr.accelerate(tried.model, tried.inputs)
    assert torch.equal(torch.get_rng_state(), generator)
    assert swapped(tried.model) == swapped(expected.model)
    assert_close(tried.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert [set(vars(m)) for m in tried.model.modules()] == [set(vars(m)) for m in plain.model.modules()]
    assert all(parameter.grad is None for parameter in tried.model.parameters())
    assert swapped(copy.deepcopy(tried.model))  # which fails on an attribute that is part of a graph
    assert_same(plain, tried, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    ("seconds", "reason"),
    [
        ({"plain": 1.0, "swapped": 2.0}, r"2e\+03 ms on our kernels, and 1e\+03 ms as it is"),
        ({"plain": 1.01, "swapped": 1.0}, "gains nothing"),
        ({"plain": 1.0}, "runs out of memory"),
    ],
)
def test_a_swap_without_a_gain_is_dropped(verdict, seconds, reason):
    example = build("torchfm xDeepFM")
    verdict.clear()
    verdict.update(seconds)
    with pytest.warns(UserWarning, match=f"found nothing to swap.*{reason}"):
        assert not swapped(fastctr.accelerate(example.model, example.inputs))


def test_a_swap_is_kept_where_the_library_runs_out_of_memory(verdict):
    example = build("torchfm xDeepFM")
    del verdict["plain"]
    fastctr.accelerate(example.model, example.inputs)
    assert runs_ours(example)


@pytest.mark.parametrize(
    ("training", "mode", "backward"),
    [(True, torch.enable_grad, True), (False, torch.enable_grad, False), (True, torch.inference_mode, False)],
)
def test_the_backward_is_timed_in_training_alone(verdict, training, mode, backward):
    example = build("torchfm xDeepFM")
    with mode(), kernels_called() as names:
        fastctr.accelerate(example.model.train(training), example.inputs)
    assert names == ({"cin_layer", "cin_layer_backward"} if backward else {"cin_layer"})


def test_training_goes_on_in_the_same_autocast_region(verdict):
    """Autocast's cache would otherwise hold casts of the weights that were made without a graph."""
    example = build("torchfm xDeepFM")
    with torch.autocast("cpu", torch.bfloat16):
        fastctr.accelerate(example.model, example.inputs)
        example.model(*example.inputs).sum().backward()
    assert all(parameter.grad is not None for parameter in example.model.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_beside_a_scripted_module(verdict):
    model = nn.Sequential(TwoLayers(), torch.jit.script(nn.Linear(1, 1)))
    assert list(swapped(fastctr.accelerate(model, torch.randn(2, 3, 4)))) == ["0.pairs", "0.pooled"]


def test_inside_distributed_data_parallel(verdict, process_group):
    example = build("torchfm xDeepFM")
    model = fastctr.accelerate(nn.parallel.DistributedDataParallel(example.model), example.inputs)
    for _ in range(2):
        example.loss(model).backward()
    assert runs_ours(example)


@pytest.mark.parametrize("before", [lambda model: model, fastctr.accelerate], ids=["plain", "accelerated"])
def test_a_wrong_example_raises_and_changes_nothing(before):
    model = before(TwoLayers())
    state = [(type(module), set(vars(module))) for module in model.modules()]
    with pytest.raises(IndexError):
        fastctr.accelerate(model, torch.randn(3))
    assert [(type(module), set(vars(module))) for module in model.modules()] == state


def test_what_cannot_be_timed_is_an_error():
    with pytest.raises(ValueError, match="cannot be timed on the meta device"):
        fastctr.accelerate(TwoLayers(), torch.empty(2, 3, 4, device="meta"))
    with pytest.raises(ValueError, match="lazy layers must have had their first call"):
        fastctr.accelerate(nn.Sequential(TwoLayers(), nn.LazyLinear(1)), torch.randn(2, 3, 4))
