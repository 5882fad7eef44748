"""PCRec's serial and parallel drivers."""

import copy
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fastctr
from fastctr.training import SerialPeers, cooperate
from tests.training import recipe


def draws(*_):
    return torch.rand(()).item(), np.random.rand(), random.random()


def drawing(peer):
    return nn.Linear(2, 2), draws


def test_an_epoch_trains_both_peers_and_then_cooperates():
    built, trained = [], []

    def build(peer):
        model, train = recipe.build(peer)
        built.append(model)
        return model, lambda epoch: (train(epoch), trained.append(copy.deepcopy(model)), (peer, epoch))[2]

    peers = SerialPeers(build, method="parameter", percentile=30)
    assert not torch.equal(built[0][0].weight, built[1][0].weight)
    assert peers.train_epoch(4) == ((0, 4), (1, 4))
    cooperate(*trained, method="parameter", percentile=30)
    for model, expected in zip(built, trained, strict=True):
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert peers.model is built[0]


def test_random_numbers_depend_on_the_seed_the_peer_and_the_epoch_alone():
    peers = SerialPeers(drawing)
    epochs = [peers.train_epoch(0), peers.train_epoch(1), SerialPeers(drawing, seed=1).train_epoch(0)]
    assert len(set(np.ravel(epochs))) == 3 * 2 * 3
    assert SerialPeers(drawing).train_epoch(1) == epochs[1]


def test_the_callers_generators_are_left_as_they_were():
    def after(function):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(5)
        function()
        return draws()

    assert after(lambda: SerialPeers(drawing).train_epoch(0)) == after(lambda: None)


def test_the_predicting_peer_learns():
    peers = SerialPeers(recipe.build)
    for epoch in range(40):
        peers.train_epoch(epoch)
    assert (peers.model.eval()(recipe.X) - recipe.Y).square().mean() < 0.3 * recipe.Y.var()


def test_mistakes_are_found_before_any_training():
    with pytest.raises(ValueError, match=r"weight is \[1, 2\] .* but \[2, 2\]"):
        SerialPeers(lambda peer: (nn.Linear(2, 1 + peer), draws))
    with pytest.raises(TypeError, match=r"build must return \(model, train\), got Linear"):
        SerialPeers(lambda peer: nn.Linear(2, 2))
    with pytest.raises(TypeError, match="train must be callable, got list"):
        SerialPeers(lambda peer: (nn.Linear(2, 2), []))
    with pytest.raises(ValueError, match="criterion must be"):
        SerialPeers(drawing, criterion="l2")
    with pytest.raises(ValueError, match="seed must be at least 0"):
        SerialPeers(drawing, seed=-1)
    with pytest.raises(ValueError, match="epoch must be at least 0"):
        SerialPeers(drawing).train_epoch(-1)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """What each of two gloo ranks found."""
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": str(Path(fastctr.__file__).parents[1]),
    }
    processes = [
        subprocess.Popen([sys.executable, recipe.__file__, str(rank), folder], env=environment)
        for rank in (0, 1)
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in (0, 1)]


@pytest.fixture
def one_thread():
    """As the ranks have: the number of threads changes the order of torch's sums."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("one_thread")
def test_two_ranks_give_the_serial_result_bit_for_bit(ranks):
    for n, options in enumerate(recipe.OPTIONS):
        orders, state = recipe.run(SerialPeers, options)
        assert orders[0][0] != orders[0][1]
        for rank in ranks:
            assert rank["runs"][n][0] == orders
            torch.testing.assert_close(rank["runs"][n][1], state, rtol=0, atol=0)


def test_both_ranks_report_a_wrong_setup(ranks):
    for rank in ranks:
        assert "must have 2 ranks, got 1" in rank["one rank"]
        assert "seed is 0 on rank 0, but 1 on rank 1" in rank["two seeds"]
