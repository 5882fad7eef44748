"""Autocast, TF32 settings, `use_reference`, devices with no kernel, threads and forks."""

import inspect
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import fastctr
from fastctr._catalog import CATALOG
from fastctr.ops import _devices
from tests.support.accuracy import assert_agree, assert_same_bits
from tests.support.backend import allow_tf32, deterministic
from tests.support.case import cast, draw
from tests.support.probes import kernels_called
from tests.support.shapes import MANY, ROWS, configure, each_op

each_route = pytest.mark.parametrize(
    "route", [nullcontext, fastctr.use_reference], ids=["kernel", "reference"]
)


def test_the_catalog_has_every_op():
    assert set(CATALOG) == set(fastctr.ops.__all__) == set(fastctr.reference.__all__)


@pytest.mark.parametrize("row", ROWS, ids=CATALOG)
def test_op_and_reference_have_one_signature(row):
    assert inspect.signature(row.op) == inspect.signature(row.reference)


@each_route
@pytest.mark.parametrize("activations", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("region", [torch.bfloat16, torch.float16], ids=str)
@each_op()
def test_autocast_runs_in_the_dtype_of_the_region(device, row, config, region, activations, route):
    """Weights stay in float32, and each gradient has the dtype of its own input."""
    case = draw(row, config, torch.float32, device)
    case = case.map(
        lambda n, t: cast(t, region if n in case.grads else activations) if n in case.batched else t
    )
    computed_in = torch.float32 if row.name == "field_aware_inner" else region  # its table is never cast
    with route(), deterministic(device.type == "cuda"):
        found = case.run(torch.autocast(device.type, region)(row.op))
        expected = case.to(computed_in).run(row.op)
    dtypes = dict.fromkeys(case.grads, region) | {f"grad of {n}": t.dtype for n, t in case.inputs.items()}
    torch.testing.assert_close(found, {n: t.to(dtypes[n]) for n, t in expected.items()}, rtol=0, atol=0)


@each_route
@each_op()
def test_autocast_leaves_float64_alone(device, row, config, route):
    case = draw(row, config, device=device)
    with route():
        assert_agree(case.run(torch.autocast(device.type, torch.bfloat16)(row.op)), case.run(row.reference))


@pytest.mark.parametrize(("matmul", "conv"), [("tf32", "ieee"), ("ieee", "tf32")])
@each_op()
def test_tf32_follows_cudnn_for_cin_and_matmul_for_the_rest(device, row, config, matmul, conv):
    flags = []

    class RecordFlags(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            named = zip(function._schema.arguments, args, strict=False)
            flags.extend(value for argument, value in named if argument.name == "tf32")
            return function(*args, **kwargs or {})

    case = draw(row, config, device=device)
    with allow_tf32(False), RecordFlags():  # which puts the settings back
        torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision = matmul, conv
        case.run(row.op)
    has_flag = "bool tf32" in str(getattr(torch.ops.fastctr, row.name).default._schema)
    assert flags == [(conv if row.name.startswith("cin") else matmul) == "tf32"] * (2 * has_flag)


@each_op()
def test_use_reference_runs_no_kernel(device, row, config):
    case = draw(row, config, device=device)
    with fastctr.use_reference(), kernels_called() as names:
        found = case.run(row.op)
    assert names == set()
    assert_agree(found, case.run(row.reference))


def _runs_kernel():
    x = torch.randn(2, 3, 4, requires_grad=True)
    return type(fastctr.ops.bi_interaction(x).grad_fn).__name__.startswith("BiInteraction")


def test_use_reference_nests_and_ends_with_its_block():
    with fastctr.use_reference():
        with fastctr.use_reference(False):
            assert _runs_kernel()
        assert not _runs_kernel()
    with pytest.raises(KeyError), fastctr.use_reference():
        raise KeyError
    assert _runs_kernel()


def test_use_reference_leaves_other_threads_alone():
    with fastctr.use_reference(), ThreadPoolExecutor(1) as pool:
        assert pool.submit(_runs_kernel).result()


def test_a_device_with_no_kernel_runs_the_reference_and_warns_once(monkeypatch):
    """Of the devices that we have no kernels for, "lazy" is the one that every build of torch has."""
    monkeypatch.setattr(_devices, "_warned", set())
    with FakeTensorMode(), warnings.catch_warnings(record=True) as caught, kernels_called() as names:
        warnings.simplefilter("always")
        results = [fastctr.ops.bi_interaction(torch.empty(2, 3, 4, device="lazy")) for _ in range(2)]
    assert names == set()
    assert [(result.shape, result.device.type) for result in results] == [((2, 4), "lazy")] * 2
    ours = [warning for warning in caught if "no lazy kernels" in str(warning.message)]
    assert [warning.filename for warning in ours] == [__file__]


@pytest.mark.cpu_only
@each_op(MANY)
def test_calls_from_several_threads_at_once(row, config):
    cases = [draw(row, config, torch.float32) for _ in range(3)]
    expected = [case.run(row.op) for case in cases]
    with ThreadPoolExecutor(3) as pool:
        for n, found in enumerate(pool.map(lambda case: case.run(row.op), cases * 8)):
            assert_same_bits(found, expected[n % 3], "beside other threads")


@pytest.mark.cpu_only
def test_a_forked_data_loader_worker_does_not_hang():
    cases = [draw(row, configure(row, MANY | {"batch": 2000})) for row in ROWS]

    def run_all(_):
        return [case.run(case.row.op, wanted=[]) for case in cases]

    expected = run_all(None)  # starts the thread pool, which the child inherits without its threads
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=run_all, multiprocessing_context="fork", timeout=120
    )
    torch.testing.assert_close(list(loader), [expected], rtol=0, atol=0)
