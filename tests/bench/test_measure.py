import itertools
import os
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fastctr.bench import _measure
from fastctr.bench._measure import peak_memory, race, unless_out_of_memory, within_free_memory

CPU = torch.device("cpu")


def test_contenders_take_turns_and_get_their_median(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(_measure, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def costing(name, costs):
        def call():
            order.append(name)
            now[0] += next(costs)

        return call

    calls = {"slow": costing("slow", iter([9, 1, 2])), "fast": costing("fast", itertools.repeat(0.001))}
    assert race(calls, CPU, rounds=3) == pytest.approx({"slow": 2, "fast": 0.001})
    assert [name for name, _ in itertools.groupby(order)] == ["slow", "fast"] * 3


def test_peak_memory_counts_what_is_held_at_once_and_not_the_inputs(device):
    x = torch.ones(2**18, device=device)

    def call():
        for _ in range(3):
            (x + 1).mul(2)

    assert peak_memory(call, x.device) == pytest.approx(2 * x.nbytes, abs=1024)


def test_peak_memory_sees_scratch_that_is_freed_inside_an_op():
    x = torch.ones(4, 2**16)
    assert peak_memory(partial(torch.logsumexp, x, 1), CPU) >= x.nbytes


def test_only_lack_of_memory_is_forgiven():
    assert list(race({"greedy": partial(torch.empty, 2**55), "modest": int}, CPU, rounds=1)) == ["modest"]
    with pytest.raises(RuntimeError, match="negative dimension"):
        unless_out_of_memory(partial(torch.empty, -1))


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is set on Linux alone")
def test_allocations_that_linux_would_overcommit_fail():
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    with within_free_memory(CPU):  # the pages are never touched
        assert (
            unless_out_of_memory(lambda: len([torch.empty(half, dtype=torch.uint8) for _ in range(3)]))
            is None
        )
    assert resource.getrlimit(resource.RLIMIT_DATA) == before
