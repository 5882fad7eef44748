import os
import socket

import pytest
import torch

from benchmarks.peers import MissingPeer, MissingZoo
from fastctr.integrations import _tiny


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except MissingZoo as error:
        pytest.skip(str(error))
    except MissingPeer as error:
        if os.environ.get("FASTCTR_REQUIRE_PEERS"):  # as `make test` sets it
            raise
        pytest.skip(str(error))


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    attempts = []

    def refuse(*args, **kwargs):
        attempts.append(args)
        raise OSError("tests have no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts


@pytest.fixture(autouse=True)
def _nothing_is_tiny(request, monkeypatch):
    """Or the small inputs of these tests would be handed back to the peers."""
    if "tiny_inputs" not in request.fixturenames:
        monkeypatch.setattr(_tiny, "applies", lambda rule, module, x: False)


@pytest.fixture
def tiny_inputs():
    """Keeps the rules for tiny inputs in force."""


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
