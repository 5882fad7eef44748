"""On a GPU, a step with `field_aware_inner`'s sparse gradient never waits for the device."""

import copy
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastctr import Field, models, ops, use_reference
from fastctr._catalog import CATALOG
from fastctr.models import _offsets
from fastctr.training import LazyAdam
from tests.support.accuracy import assert_same_bits, draw_for
from tests.support.backend import Backend, deterministic
from tests.support.gpu import as_on_a_tested_gpu
from tests.support.shapes import FEW, MANY, configure

ROW = CATALOG["field_aware_inner"]
SPARSE = partial(ops.field_aware_inner, sparse=True)
FIELDS = [Field("a", 7), Field("b", 300), Field("c", 40, slots=3), Field("d", 2)]

each_model = pytest.mark.parametrize(
    "kind", [models.FFM, partial(models.ONN, hidden=(8,))], ids=["FFM", "ONN"]
)


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch: pytest.MonkeyPatch, backend: Backend) -> None:
    as_on_a_tested_gpu(monkeypatch, backend)
    monkeypatch.setattr(_offsets, "_rows", _offsets._rows_or_end)  # a model's check of ids, as on a GPU


class NoWaiting(TorchDispatchMode):
    """Refuses the operators that, on a GPU, would bring a value or a size to the host."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        if function is torch.ops.aten.index.Tensor:
            waits = any(index.dtype == torch.bool for index in tree_leaves(args[1]) if index is not None)
        if waits or function is torch.ops.aten._coalesce.default:
            raise RuntimeError(f"{function} waits for the device")
        return function(*args, **kwargs or {})


def draw_batch(device: torch.device) -> tuple[Tensor, Tensor]:
    ids = torch.cat([torch.randint(field.size, (50, field.slots)) for field in FIELDS], 1)
    return ids.to(device), torch.rand(len(ids)).round().to(device)


def step(model: nn.Module, optimizer: LazyAdam, ids: Tensor, labels: Tensor) -> None:
    optimizer.zero_grad()
    functional.binary_cross_entropy_with_logits(model(ids), labels).backward()
    optimizer.step()


@pytest.mark.kernel
@pytest.mark.parametrize("rows", [1, 11, 5000])
@pytest.mark.parametrize("sizes", [FEW | {"batch": 0}, FEW, MANY], ids=["empty", "few", "many"])
@pytest.mark.parametrize("split", [False, True], ids=["packed", "list"])
def test_the_gradient_has_each_id_and_then_zeros(
    backend: Backend, split: bool, sizes: dict[str, Any], rows: int
) -> None:
    config = configure(ROW, sizes | {"rows": rows}, {"split": split, "values": True, "mixed": True})
    case = draw_for(backend, ROW, config, torch.float32)
    ids, leaves = case.inputs["ids"], case.leaves()
    with deterministic(backend.name != "cpu"):
        assert_same_bits(case.run(SPARSE), case.run(ROW.op), "sparse")
    with NoWaiting():
        *of_tables, _ = torch.autograd.grad(case.bind(SPARSE)(*leaves), leaves, case.grads["result"])
    distinct = ids.unique()
    for grad in of_tables:
        (listed,) = grad._indices()
        assert len(listed) == min(ids.numel(), rows)
        assert len(listed) < 2 or not grad.is_coalesced()
        assert torch.equal(listed[: len(distinct)], distinct)
        assert torch.isin(listed, distinct).all()
        assert not grad._values()[len(distinct) :].any()


def test_the_backward_needs_no_data(device: torch.device) -> None:
    with FakeTensorMode():
        table = torch.empty(99, 5, 4, device=device, requires_grad=True)
        ids = torch.empty(3, 5, dtype=torch.int64, device=device)
        (found,) = torch.autograd.grad(SPARSE(table, ids).sum(), table)
    assert (found.is_sparse, found.shape) == (True, table.shape)


@pytest.mark.kernel
@each_model
def test_a_whole_step_never_waits_and_moves_the_rows_that_the_reference_does(
    device: torch.device, kind: Any
) -> None:
    model = kind(FIELDS, sparse=True).to(device, torch.float64)
    plain = copy.deepcopy(model)
    optimizer, plain_optimizer = (LazyAdam(m.parameters(), 0.01) for m in (model, plain))
    for _ in range(3):
        ids, labels = draw_batch(device)
        with NoWaiting():
            step(model, optimizer, ids, labels.double())
        with use_reference():
            step(plain, plain_optimizer, ids, labels.double())
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "wait", [Tensor.unique_consecutive, Tensor.item, lambda t: t[t > 0], lambda t: t.nonzero()]
)
def test_the_mode_sees_a_wait(wait: Any) -> None:
    with pytest.raises(RuntimeError, match="waits for the device"), NoWaiting():
        wait(torch.ones(1))


@each_model
def test_a_graph_replays_whole_steps(backend: Backend, device: torch.device, kind: Any) -> None:
    if backend.name != "cuda":
        pytest.skip("needs a GPU, and --backend cuda")
    model = kind(FIELDS, sparse=True).to(device, torch.float64)
    eager = copy.deepcopy(model)
    optimizer, eager_optimizer = (LazyAdam(m.parameters(), 0.01) for m in (model, eager))
    batches = [(ids, labels.double()) for ids, labels in map(draw_batch, [device] * 4)]
    static = [tensor.clone() for tensor in batches[0]]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(model, optimizer, *static)
    with torch.cuda.graph(graph, stream=stream):
        step(model, optimizer, *static)
    for batch in batches[1:]:
        for target, source in zip(static, batch, strict=True):
            target.copy_(source)
        graph.replay()
    for batch in batches:
        step(eager, eager_optimizer, *batch)
    torch.testing.assert_close(model.state_dict(), eager.state_dict())
