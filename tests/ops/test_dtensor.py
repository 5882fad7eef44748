"""DTensors on two gloo ranks against one process. As a module: one of the ranks.

The ranks start once, for all the checks. They stop at the first failure, after which they are out of step.
"""

import copy
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.debug import CommDebugMode

import fastctr
from fastctr._catalog import CATALOG, Row
from fastctr.nn import Cross, OuterProjection
from tests.support.accuracy import assert_agree
from tests.support.case import Case, draw
from tests.support.probes import kernels_called, run_python
from tests.support.shapes import FEW, ROWS, configure

pytestmark = pytest.mark.cpu_only

BY_BATCH, WHOLE = Shard(0), Replicate()
Placements = list[Placement]


def draw_case(row: Row, batch: int = 5, options: Any = None, dtype: torch.dtype = torch.float64) -> Case:
    return draw(row, configure(row, FEW | {"batch": batch}, options), dtype)


def spread(case: Case, mesh: DeviceMesh, samples: Placements, weights: Placements | None) -> Case:
    """The case with DTensors, cut from what every rank has drawn alike. None leaves the weights plain."""

    def place(name: str, tensor: Tensor) -> Tensor:
        placements = samples if name in case.batched else weights
        if placements == [Partial()]:
            share = tensor * (2, -1)[mesh.get_local_rank()]
            return DTensor.from_local(share, mesh, placements)
        return (
            tensor if placements is None else distribute_tensor(tensor, mesh, placements, src_data_rank=None)
        )

    return case.map(place)


def gathered(found: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in found.items()}


def by_batch(row: Row, mesh: DeviceMesh) -> None:
    """Five samples give the ranks unequal shares, and one leaves the second rank with none."""
    for batch, options in [*((5, options) for options in row.options), (4, None), (1, None)]:
        case = draw_case(row, batch, options)
        distributed = spread(case, mesh, [BY_BATCH], [WHOLE])
        with CommDebugMode() as collectives:
            found = distributed.run(row.op)
        assert collectives.get_total_counts() == 0
        for name, tensor in found.items():
            expected = BY_BATCH if name.removeprefix("grad of ") in case.batched else Partial()
            assert tensor.placements == (expected,), name
        assert_agree(gathered(found), case.run(row.reference))


def plain_weights(row: Row, mesh: DeviceMesh) -> None:
    case = draw_case(row)
    with kernels_called() as names:
        found = spread(case, mesh, [BY_BATCH], None).run(row.op)
    assert names == {row.name, f"{row.name}_backward"}
    for name, tensor in found.items():
        assert type(tensor) is (DTensor if name.removeprefix("grad of ") in case.batched else Tensor), name
    assert_agree(gathered(found), case.run(row.reference))


def other_placements(row: Row, mesh: DeviceMesh) -> None:
    case = draw_case(row)
    expected = case.run(row.reference)
    for samples, weights in [(WHOLE, WHOLE), (Shard(1), WHOLE), (Partial(), Partial()), (BY_BATCH, Shard(0))]:
        assert_agree(gathered(spread(case, mesh, [samples], [weights]).run(row.op)), expected)
    sharded, whole = (spread(case, mesh, [samples], [WHOLE]) for samples in (BY_BATCH, WHOLE))
    for name in sorted(case.batched):  # in one order on both ranks
        mixed = whole.map(lambda n, t, name=name: (sharded.inputs | sharded.grads)[n] if n == name else t)
        assert_agree(gathered(mixed.run(row.op)), expected)


def two_dimensions(row: Row, _: DeviceMesh) -> None:
    case, mesh = draw_case(row), square_mesh()
    for samples in ([BY_BATCH, WHOLE], [WHOLE, BY_BATCH], [BY_BATCH, BY_BATCH]):
        for weights in ([WHOLE, WHOLE], None):
            assert_agree(gathered(spread(case, mesh, samples, weights).run(row.op)), case.run(row.reference))


def on_the_reference(row: Row, mesh: DeviceMesh) -> None:
    case = draw_case(row)
    with fastctr.use_reference():
        assert_agree(gathered(spread(case, mesh, [BY_BATCH], [WHOLE]).run(row.op)), case.run(row.reference))


def under_autocast(row: Row, mesh: DeviceMesh) -> None:
    case, op = draw_case(row, dtype=torch.float32), torch.autocast("cpu", torch.bfloat16)(row.op)
    case = case.map(lambda name, tensor: tensor.bfloat16() if name in case.grads else tensor)
    found, expected = gathered(spread(case, mesh, [BY_BATCH], [WHOLE]).run(op)), case.run(op)
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert (found[name] - tensor).norm() <= 2**-7 * tensor.norm(), name


def second_order(row: Row, mesh: DeviceMesh) -> None:
    def penalty_gradients(case: Case) -> dict[str, Tensor]:
        leaves = case.leaves()
        result = gathered({"result": case.bind(row.op)(*leaves)[0]})["result"]
        slopes = torch.autograd.grad(result.sin().sum(), leaves, create_graph=True)
        penalty = sum(slope.square().sum() for slope in gathered(dict(enumerate(slopes))).values())
        return gathered(dict(zip(case.differentiable, torch.autograd.grad(penalty, leaves), strict=True)))

    case = draw_case(row)
    for weights in ([WHOLE], None):
        distributed = spread(case, mesh, [BY_BATCH], weights)
        if torch.__version__ < "2.12":
            with pytest.raises(ValueError, match=r"create_graph=True with DTensors needs torch 2\.12"):
                penalty_gradients(distributed)
        else:
            assert_agree(penalty_gradients(distributed), penalty_gradients(case))


def compiled(mesh: DeviceMesh) -> None:
    row = CATALOG["pairwise_attention"]
    case = draw_case(row)
    for weights in ([WHOLE], None):
        distributed = spread(case, mesh, [BY_BATCH], weights)
        bound = torch.compile(distributed.bind(row.op), backend="aot_eager", fullgraph=True)
        assert_agree(gathered(distributed.run_bound(bound)), case.run(row.reference))


def training(mesh: DeviceMesh) -> None:
    """Layers between torch's own, whose gradients reach an optimiser."""
    model = nn.Sequential(
        nn.Linear(6, 20), nn.Unflatten(1, (5, 4)), OuterProjection(4, 3), Cross(3, 2), nn.Linear(3, 1)
    ).double()
    replicated, x = distribute_module(copy.deepcopy(model), mesh), torch.randn(8, 6, dtype=torch.float64)
    for module, batch in ((model, x), (replicated, distribute_tensor(x, mesh, [BY_BATCH]))):
        optimizer = torch.optim.SGD(module.parameters(), 0.01)
        for _ in range(2):
            optimizer.zero_grad()
            module(batch).tanh().mean().backward()
            optimizer.step()
    assert_agree(gathered(replicated.state_dict()), model.state_dict())
    with torch.inference_mode():
        assert_agree([replicated(distribute_tensor(x, mesh, [BY_BATCH])).full_tensor()], [model(x)])


def errors(mesh: DeviceMesh) -> None:
    row = CATALOG["graph_propagate"]
    plain = draw_case(row)
    case = spread(plain, mesh, [BY_BATCH], [WHOLE])
    elsewhere = spread(plain, square_mesh(), [BY_BATCH, WHOLE], [WHOLE, WHOLE])
    longer = spread(draw_case(row, 6), mesh, [BY_BATCH], [WHOLE])
    for name, source, message in [
        ("h", plain, "must be a DTensor when another argument is"),
        ("adjacency", plain, "must be a DTensor when another argument is"),
        ("adjacency", longer, r"must have the batch of h, \[5, 5, 4\], got \[6, 5, 5\]"),
        ("adjacency", elsewhere, "must be on DeviceMesh.* like h"),
        ("w_in", elsewhere, "must be on DeviceMesh.* like h"),
        ("w_in", case.to(torch.float32), "must be float64 like h"),
    ]:
        with pytest.raises(ValueError, match=f"graph_propagate: {name} {message}"):
            row.op(**case.arguments({name: source.inputs[name]}))
    with pytest.raises(ValueError, match="graph_propagate: the samples must be a DTensor"):
        row.op(**case.arguments({"h": None, "adjacency": None}))


def sparse_is_for_inference_alone(mesh: DeviceMesh) -> None:
    row = CATALOG["field_aware_inner"]
    plain, op = draw_case(row), partial(row.op, sparse=True)
    case = spread(plain, mesh, [BY_BATCH], None)
    with pytest.raises(ValueError, match="sparse must be False with DTensors"):
        case.run(op)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error")
        (result,) = case.bind(op)(*case.leaves())
    assert_agree([result.full_tensor()], [row.reference(**plain.arguments())])


@cache
def square_mesh() -> DeviceMesh:
    return init_device_mesh("cpu", (2, 1))


FOR_EACH_OP = [
    by_batch,
    plain_weights,
    other_placements,
    two_dimensions,
    on_the_reference,
    under_autocast,
    second_order,
]
CHECKS: dict[str, Callable[[DeviceMesh], None]] = {
    **{f"{check.__name__}-{row.name}": partial(check, row) for check in FOR_EACH_OP for row in ROWS},
    **{check.__name__: check for check in (compiled, training, errors, sparse_is_for_inference_alone)},
}


def run_rank(folder: Path, rank: int) -> None:
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    mesh = init_device_mesh("cpu", (2,))
    for name, check in CHECKS.items():
        print(f"rank {rank}: {name}", flush=True)
        torch.default_generator.manual_seed(0)
        check(mesh)
    torch.distributed.destroy_process_group()


def test_two_ranks_match_one_process(tmp_path: Path) -> None:
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(
            [str(Path(fastctr.__file__).parents[1]), str(Path(__file__).parents[2])]
        ),
    }
    with ExitStack() as stack:
        ranks = [
            stack.enter_context(
                subprocess.Popen([sys.executable, "-m", __name__, tmp_path, str(rank)], env=environment)
            )
            for rank in range(2)
        ]
    assert [rank.returncode for rank in ranks] == [0, 0]


def test_an_ordinary_call_does_not_import_dtensor() -> None:
    code = """
import sys, torch, fastctr
fastctr.ops.bi_interaction(torch.ones(2, 3, 4).as_subclass(type("Own", (torch.Tensor,), {})))
print("torch.distributed.tensor" in sys.modules)
"""
    assert run_python(code) == "False"


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]), int(sys.argv[2]))
