"""The cases of `fastctr bench` under pytest-benchmark: `pytest benchmarks -k "pairwise_inner and step"`."""

import pytest
import torch

from fastctr.bench._cases import Case, select
from fastctr.bench._run import contenders
from fastctr.bench._workload import Workload

ENTRIES = [
    pytest.param(case, function, id=f"{case} {name}".replace(" ", "-"))
    for case in select()
    for name, function in contenders(case.row).items()
]


@pytest.fixture
def work(case, pytestconfig):
    small = Case(case.row, case.config | {"batch": 2})
    return Workload(small if pytestconfig.getoption("quick") else case, torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(("case", "function"), ENTRIES)
def test_forward(benchmark, case, function, work):
    benchmark.group = f"{case}: forward"
    with torch.no_grad():
        out = benchmark(work.forward(function))
    assert [out.shape] == [grad.shape for grad in work.upstream]


@pytest.mark.parametrize(("case", "function"), ENTRIES)
def test_step(benchmark, case, function, work):
    benchmark.group = f"{case}: forward plus backward"
    error, right = work.check(function)
    assert right, f"the error against float64 is {error:.0e}"
    benchmark(work.step(function))
