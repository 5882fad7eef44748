"""Steps flush denormals on all of torch's threads, and leave each with the caller's mode."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastctr.training._engine.runtime import flushing_denormals
from tests.support.backend import use_threads

pytestmark = pytest.mark.cpu_only


def share_flushed():
    """Of a product that is long enough for every thread to take a part."""
    denormals = torch.full((1 << 18,), 2.0**-100) * 2.0**-40
    return denormals.view(torch.int32).eq(0).float().mean().item()


def on_a_new_thread(function):
    """Which has no intra-op threads yet, and takes its own with it when it ends."""
    with use_threads(3), ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("caller_flushes", [False, True])
@pytest.mark.parametrize("threads_exist", [False, True])
def test_every_thread_flushes_and_then_has_the_callers_mode(threads_exist, caller_flushes):
    def during_and_after():
        if threads_exist:
            assert share_flushed() == 0
        torch.set_flush_denormal(caller_flushes)
        with flushing_denormals():
            during = share_flushed()
        return during, share_flushed()

    assert on_a_new_thread(during_and_after) == (1, caller_flushes)


def test_an_error_restores_the_mode_too():
    def after_an_error():
        with pytest.raises(KeyError), flushing_denormals():
            raise KeyError
        return share_flushed()

    assert on_a_new_thread(after_an_error) == 0
