"""On a GPU of an untested kind, an op's first eager call compares its kernels with the reference."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fastctr
from fastctr import ops, reference
from fastctr._catalog import CATALOG
from fastctr.ops import _first_call
from tests.support.accuracy import assert_agree
from tests.support.backend import allow_tf32
from tests.support.case import draw
from tests.support.gpu import as_on_an_untested_gpu, fused_op
from tests.support.probes import kernels_called
from tests.support.shapes import DTYPES, FEW, ROWS, configure

pytestmark = pytest.mark.filterwarnings("error:fastctr")


@pytest.fixture(autouse=True)
def checks(monkeypatch, backend):
    """The dtype of each check that has been made."""
    as_on_an_untested_gpu(monkeypatch, backend, CATALOG)
    made, find_fault = [], _first_call.find_fault
    monkeypatch.setattr(_first_call, "find_fault", lambda *args: made.append(args[-1]) or find_fault(*args))
    torch.compiler.reset()
    return made


@pytest.fixture
def emulator(backend):
    if backend.name != "simt":
        pytest.skip("needs --backend simt")
    from tests.simt.backend import load

    return load()


@pytest.fixture
def x(device):
    return torch.randn(3, 4, 5, device=device, requires_grad=True)


@contextmanager
def broken_tensor_cores(emulator):
    emulator.library.simt_break_tensor_cores(True)
    try:
        yield
    finally:
        emulator.library.simt_break_tensor_cores(False)


def plant(monkeypatch, name, direction, spoil):
    """Passes the first output of one of an op's kernels through `spoil`."""
    kernel = getattr(fused_op(name), direction)

    def faulty(*args):
        first, *rest = kernel(*args)
        return [spoil(first), *rest]

    monkeypatch.setattr(fused_op(name), direction, faulty)


def runs_kernel(function, *args):
    with kernels_called() as names:
        function(*args)
    return bool(names)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("row", ROWS, ids=CATALOG)
def test_sound_kernels_pass_once_with_room_to_spare(monkeypatch, checks, row, dtype, device):
    """A GPU sums in another order, which must not raise a false alarm."""
    monkeypatch.setitem(_first_call.TOLERANCES, dtype, _first_call.TOLERANCES[dtype] / 4)
    monkeypatch.setattr(_first_call, "TF32_TOLERANCE", _first_call.TF32_TOLERANCE / 4)
    case = draw(row, configure(row, FEW), dtype, device)
    case.run(row.op)
    assert runs_kernel(case.run, row.op)
    assert checks == [dtype]


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["pairwise_inner", "cin", "outer_projection"])
def test_a_fault_in_the_emulated_tensor_cores_is_caught(emulator, name, dtype):
    """In float32 too while TF32 is off, since it may be turned on later. float64 never uses them."""
    row = CATALOG[name]
    case = draw(row, configure(row, FEW), dtype)
    with emulator.emulate("sm_80"), broken_tensor_cores(emulator), allow_tf32(False):
        with pytest.warns(UserWarning, match=f"{name} kernels differ from the reference in {dtype}"):
            found = case.run(row.op)
        assert not runs_kernel(case.run, row.op)
        assert runs_kernel(case.to(torch.float64).run, row.op)
        assert runs_kernel(ops.bi_interaction, case.inputs["x"])
    torch.testing.assert_close(found, case.run(row.reference), rtol=0, atol=0)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("row", ROWS, ids=CATALOG)
def test_a_fault_in_either_direction_warns_once_and_leaves_the_reference(monkeypatch, row, direction, device):
    plant(monkeypatch, row.name, direction, lambda tensor: tensor.roll(1, 0))
    case = draw(row, configure(row, FEW), device=device)
    with pytest.warns(UserWarning, match=f"{row.name} kernels differ.*relative error") as caught:
        runs = [case.run(row.op) for _ in range(2)]
    assert len(caught) == 1
    for found in runs:
        assert_agree(found, case.run(row.reference))


def raising(error):
    def spoil(tensor):
        raise error

    return spoil


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda tensor: tensor * torch.nan, "error is inf"),
        (raising(RuntimeError("bad launch")), "bad launch"),
    ],
    ids=["NaN", "an error"],
)
def test_other_faults(monkeypatch, x, spoil, complaint):
    plant(monkeypatch, "bi_interaction", "forward", spoil)
    with pytest.warns(UserWarning, match=complaint) as caught:
        assert torch.equal(ops.bi_interaction(x), reference.bi_interaction(x))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_lack_of_memory_is_no_verdict(monkeypatch, checks, x):
    with monkeypatch.context() as patch:
        plant(patch, "bi_interaction", "forward", raising(torch.OutOfMemoryError("full")))
        with pytest.raises(torch.OutOfMemoryError):
            ops.bi_interaction(x)
    assert runs_kernel(ops.bi_interaction, x)
    assert len(checks) == 2


def test_an_architecture_that_has_passed_is_not_checked(monkeypatch, checks, x):
    monkeypatch.setattr(_first_call, "PASSED_ARCHITECTURES", {torch.cuda.get_device_capability(x.device)})
    assert runs_kernel(ops.bi_interaction, x)
    assert checks == []


def test_a_wrong_dtype_gives_its_usual_error(checks, x):
    with pytest.raises(ValueError, match="x must be float16"):
        ops.bi_interaction(x.long())
    assert checks == []


def test_the_global_generators_are_untouched(checks, device):
    def states():
        return [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]

    cases = [draw(row, configure(row, FEW), device=device) for row in ROWS]
    before = states()
    for case in cases:
        case.run(case.row.op)
    assert len(checks) == len(ROWS)
    torch.testing.assert_close(states(), before, rtol=0, atol=0)


def with_fake_tensors(layer, x):
    with FakeTensorMode() as mode:
        layer(mode.from_tensor(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda layer, x: torch.compile(layer, fullgraph=True, backend="aot_eager")(x),
        lambda layer, x: torch.export.export(layer, (x,)),
        lambda layer, x: torch.jit.trace(layer, x, check_trace=False),
        lambda layer, x: torch.fx.symbolic_trace(layer),
        lambda layer, x: make_fx(layer)(x),
        lambda layer, x: make_fx(layer, pre_dispatch=True)(x),
        with_fake_tensors,
    ],
    ids=["compile", "export", "jit", "fx", "make_fx", "pre_dispatch", "fake"],
)
def test_a_trace_leaves_the_check_to_the_next_eager_call(checks, x, trace):
    trace(fastctr.nn.BiInteraction(), x)
    assert checks == []
    ops.bi_interaction(x)
    assert checks == [x.dtype]


def test_a_capture_leaves_the_check_to_the_next_eager_call(monkeypatch, checks, x):
    capture = torch.cuda.graph(torch.cuda.CUDAGraph()) if x.is_cuda else nullcontext()
    with monkeypatch.context() as patch, capture:
        if not x.is_cuda:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        ops.bi_interaction(x)
    assert checks == []
    ops.bi_interaction(x)
    assert checks == [x.dtype]


def test_code_that_was_compiled_earlier_follows_the_verdict(monkeypatch, x):
    compiled = torch.compile(fastctr.nn.BiInteraction(), fullgraph=True, backend="eager")
    compiled(x)
    assert runs_kernel(compiled, x)
    with monkeypatch.context() as patch:
        plant(patch, "bi_interaction", "backward", torch.neg)
        with pytest.warns(UserWarning, match="differ from the reference"):
            ops.bi_interaction(x)
    compiled(x)
    assert not runs_kernel(compiled, x)


@pytest.mark.parametrize(
    "context",
    [
        lambda device: torch.inference_mode(),
        lambda device: torch.no_grad(),
        lambda device: torch.autocast(device.type, torch.bfloat16),
        lambda device: device,
        lambda device: FlopCounterMode(display=False),
    ],
    ids=["inference", "no_grad", "autocast", "default device", "dispatch mode"],
)
def test_the_mode_of_the_caller_does_not_matter(checks, x, context):
    with context(x.device):
        result = ops.pairwise_inner(x)
    assert checks == [result.dtype]


def test_a_checkpoint_does_not_see_the_check(checks, x):
    total = checkpoint(lambda x: ops.bi_interaction(x.sin()).square().sum(), x, use_reentrant=False)
    expected = reference.bi_interaction(x.sin()).square().sum()
    torch.testing.assert_close(torch.autograd.grad(total, x), torch.autograd.grad(expected, x))
    assert checks == [x.dtype]


def test_a_first_call_inside_a_backward(checks, x):
    x.register_hook(lambda grad: grad + ops.bi_interaction(grad).unsqueeze(1))
    x.sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 7))
    assert checks == [x.dtype]


def test_threads_share_one_check(monkeypatch, checks, x):
    plant(monkeypatch, "bi_interaction", "forward", torch.neg)
    with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(4) as pool:
        warnings.simplefilter("always")
        results = [future.result() for future in [pool.submit(ops.bi_interaction, x) for _ in range(4)]]
    assert (len(checks), len(caught)) == (1, 1)
    assert all(torch.equal(result, reference.bi_interaction(x)) for result in results)
