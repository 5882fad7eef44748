import pytest
import torch

from fastctr._catalog import CATALOG, Row
from fastctr.bench._cases import Case
from fastctr.bench._run import contenders
from fastctr.bench._workload import Workload

CPU = torch.device("cpu")


def small(row, batch=5, **options):
    sizes = {
        key: (4, 6) if isinstance(value, tuple) else min(value, 5) if type(value) is int else value
        for key, value in row.configs[0].items()
    }
    return Case(row, sizes | {"batch": batch} | options)


@pytest.mark.parametrize("row", CATALOG.values(), ids=CATALOG)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_every_contender_computes_the_op(row, dtype):
    for options in row.options:
        work = Workload(small(row, **options), CPU, dtype)
        for name, function in contenders(row).items():
            if name == "fastctr" or dtype == torch.float64:
                error, right = work.check(function)
                assert right, f"{name} with {options} is off by {error}"


def _wrong_in_the_last_sample(out):
    return torch.cat([out[:-1], out[-1:] * 1.01])


FAULTS = {
    "output": lambda out: out + 1e-3,
    "gradient": lambda out: out + 1e-3 * (out - out.detach()),
    "last sample": _wrong_in_the_last_sample,
    "nan": lambda out: out * torch.nan,
    "inference": lambda out: out if torch.is_grad_enabled() else 2 * out,
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_the_check_finds_a_fault(fault):
    row = CATALOG["outer_projection"]
    work = Workload(small(row, batch=600), CPU, torch.float32)  # the reference takes it in slices
    assert work.check(row.op)[1]
    assert not work.check(lambda **arguments: fault(row.op(**arguments)))[1]


@pytest.mark.parametrize("tf32", [False, True])
def test_the_check_allows_the_rounding_of_tf32_only_where_that_is_on(tf32):
    row = CATALOG["factorized_inner"]
    work = Workload(small(row), CPU, torch.float32, tf32)
    assert work.check(lambda **arguments: row.op(**arguments) * (1 + 2**-11))[1] is tf32


def test_the_check_covers_a_second_result():
    row = CATALOG["pairwise_attention"]
    work = Workload(small(row, batch=300, scale=True, return_weights=True), CPU, torch.float64)

    def faulty(**arguments):
        pooled, weights = row.op(**arguments)
        return pooled, weights + 1e-3

    assert work.check(row.op)[1]
    assert not work.check(faulty)[1]


def test_ids_and_lists_of_tensors():
    def lookup(tables, ids):
        return sum(torch.nn.functional.embedding(ids, table, sparse=True) for table in tables)

    def inputs(batch):
        return {"tables": [torch.randn(9, 3), torch.randn(9, 3)], "ids": torch.randint(9, (batch,))}

    class Lookup(Row):
        op = reference = staticmethod(lookup)

    row = Lookup("lookup", "FFM", inputs, lambda batch: batch, lookup, None, [{"batch": 300}])
    work = Workload(Case(row, row.configs[0]), CPU, torch.float64)
    assert work.arguments["ids"].dtype == torch.int64
    assert [table.dtype for table in work.arguments["tables"]] == [torch.float64] * 2
    assert work.check(lookup)[1]
    assert work.least_bytes() == 8 * (3 * 54 + 2 * 300 + 2 * 900)
