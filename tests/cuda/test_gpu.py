"""What only a GPU can show: streams, graphs, several devices, and tensors of more than 2^31 elements."""

import math
from functools import partial

import pytest
import torch

from fastctr._catalog import CATALOG
from tests.support import shapes
from tests.support.accuracy import Judge, assert_same_bits, check_kernels, draw_for
from tests.support.backend import deterministic
from tests.support.shapes import MANY, ROWS, each_op

# Asks for more shared memory than a kernel gets by default, which has to be granted on each device.
WIDE = {"batch": 40, "fields": 39, "dim": 64, "maps": 64, "width": 64, "layers": (64, 32), "activation": None}

some_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(autouse=True)
def _on_a_gpu(backend):
    if backend.name != "cuda":
        pytest.skip("needs a GPU, and --backend cuda")
    with deterministic(True):
        yield


def blank(case):
    """Tensors like the case's, on which a kernel that runs too early gives NaN."""
    return case.map(lambda _, t: torch.full_like(t, torch.nan) if t.is_floating_point() else t.clone())


def fill(target, source):
    for name, tensor in (target.inputs | target.grads).items():
        tensor.copy_((source.inputs | source.grads)[name])


@some_dtypes
@each_op(MANY, WIDE)
def test_side_stream(backend, row, config, dtype):
    case = draw_for(backend, row, config, dtype)
    expected, late = case.run(row.op), blank(case)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        late.run(row.op)  # fills this stream's pool of memory, since a fresh allocation may synchronise
        torch.cuda._sleep(50_000_000)
        fill(late, case)
        found = late.run(row.op)
    torch.cuda.synchronize()
    assert_same_bits(found, expected, "on a side stream")


@some_dtypes
@each_op(MANY, WIDE)
def test_graph_capture(backend, row, config, dtype):
    """Capture fails on any synchronisation, and work on another stream would be missing from the replay."""
    cases = [draw_for(backend, row, config, dtype) for _ in range(2)]
    for variant in backend.variants(dtype):
        static, graph = blank(cases[0]), torch.cuda.CUDAGraph()
        with variant.active():
            expected = [case.run(row.op) for case in cases]
            with torch.cuda.graph(graph):
                found = static.run(row.op)
        for case, wanted in zip(cases, expected, strict=True):
            fill(static, case)
            graph.replay()
            assert_same_bits(found, wanted, f"replayed, {variant}")


@some_dtypes
@pytest.mark.parametrize("split", [False, True], ids=["packed", "list"])
@pytest.mark.parametrize("rows", [99, 5000])
def test_graph_capture_of_a_sparse_gradient(backend, rows, split, dtype):
    """The two cases differ in how many distinct ids they have."""
    row = CATALOG["field_aware_inner"]
    config = shapes.configure(row, MANY | {"rows": rows, "split": split})
    cases = [draw_for(backend, row, config, dtype) for _ in range(2)]
    cases[1].inputs["ids"] //= 2
    expected = [case.run(row.op) for case in cases]
    static, graph = blank(cases[0]), torch.cuda.CUDAGraph()
    sparse_op, leaves = static.bind(partial(row.op, sparse=True)), static.leaves()
    with torch.cuda.graph(graph):
        grads = torch.autograd.grad(sparse_op(*leaves), leaves, static.grads["result"])
    for case, wanted in zip(cases, expected, strict=True):
        fill(static, case)
        graph.replay()
        found = {f"grad of {n}": grad.to_dense() for n, grad in zip(case.differentiable, grads, strict=True)}
        assert_same_bits(found, {name: wanted[name] for name in found}, "replayed")


@two_gpus
@some_dtypes
@each_op(MANY, WIDE)
def test_a_device_that_is_not_the_current_one(backend, row, config, dtype):
    case = draw_for(backend, row, config, dtype)
    case.run(row.op)
    moved = case.to("cuda:1")
    check_kernels(backend, [moved])
    assert {tensor.device.index for tensor in moved.run(row.op).values()} == {1}
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=two_gpus)])
@each_op()
def test_tensors_on_two_devices(backend, row, config, other):
    case = draw_for(backend, row, config, torch.float32)
    if len(case.inputs) == 1:
        pytest.skip("takes one tensor")
    for name, tensor in case.inputs.items():
        with pytest.raises(ValueError, match=f"{row.name}: .* must be on") as error:
            row.op(**case.arguments({name: tensor.to(other)}))
        assert "cuda:0" in str(error.value)
        assert other in str(error.value)


def test_dense_tensors_past_two_to_the_31(backend):
    """A batch repeated until its largest tensor is that long. One test for all ops, to keep the peak low."""
    if torch.cuda.mem_get_info()[0] < 28 << 30:
        pytest.skip("needs 28 GB of free GPU memory")
    for row in ROWS:
        config = shapes.configure(row, {"batch": 64, "fields": 16, "dim": 64}, row.options[0])
        case = draw_for(backend, row, config, torch.bfloat16)
        judge, ends = Judge(case), repeated_ends(case)
        for label, run in ends.items():
            judge.check(run, label=f"{row.name}, {label}")
        torch.cuda.empty_cache()


def repeated_ends(case):
    tensors = case.inputs | case.grads
    repeats = math.ceil(2**31 / max(tensors[name].numel() for name in case.batched)) + 1
    huge = case.map(lambda name, t: t.repeat(repeats, *[1] * (t.dim() - 1)) if name in case.batched else t)
    batch = len(next(iter(case.grads.values())))
    found = huge.run(case.row.op, wanted=case.batched)
    return {
        label: {name: tensor[part].cpu() for name, tensor in found.items()}
        for label, part in [("first samples", slice(batch)), ("last samples", slice(-batch, None))]
    }
