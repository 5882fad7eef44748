"""LazyAdam's CUDA kernel, on a GPU and in the emulator."""

import pytest
import torch
from torch import nn

from fastctr.training import LazyAdam
from fastctr.training._engine import lazy_adam as _lazy_adam
from tests.support.gpu import as_on_an_untested_gpu
from tests.support.probes import kernels_called
from tests.training.test_lazy_adam import batches, by_hand, sparse, stepped

pytestmark = [pytest.mark.kernel, pytest.mark.filterwarnings("error:fastctr")]

# In 16 bits: three steps, each of which rounds a weight below 8 by half a unit.
TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-12, torch.bfloat16: 4e-2, torch.float16: 6e-3}


def stepped_on(device, start, steps):
    return stepped(start.to(device), [(rows.to(device), values.to(device)) for rows, values in steps]).cpu()


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((1, 1), 700),
        ((50,), 1),
        ((9, 3), 16),
        ((9, 3), 17),
        ((900, 10), 1500),
        ((40, 37), 600),
        ((60, 7, 4), 99),
    ],
)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_steps_follow_the_formula(device, shape, count, dtype):
    """The counts give one segment, two, and several passes over their ends."""
    start, steps = torch.randn(shape).to(dtype), list(batches(shape, count, dtype))
    with kernels_called() as names:
        found = stepped_on(device, start, steps)
    assert names
    torch.testing.assert_close(found.double(), by_hand(start, steps, 0.1), rtol=0, atol=TOLERANCES[dtype])
    untouched = torch.ones(shape[0], dtype=torch.bool).index_fill_(0, torch.cat([s[0] for s in steps]), False)
    assert torch.equal(found[untouched], start[untouched])


@pytest.mark.parametrize("row", [-1, 4])
def test_a_bad_row_trips_an_assertion_before_any_update(backend, row):
    if backend.name != "simt":
        pytest.skip("needs --backend simt")
    table = nn.Parameter(torch.ones(4, 2))
    table.grad = sparse(torch.tensor([0, row, 2]), torch.ones(3, 2), table.shape)
    with pytest.raises(RuntimeError, match=r"assertion failed.*rows must be in"):
        LazyAdam([table]).step()
    assert table.eq(1).all()


@pytest.mark.parametrize("faulty", [False, True])
def test_the_first_step_on_an_untested_gpu_checks_the_kernel(monkeypatch, backend, device, faulty):
    as_on_an_untested_gpu(monkeypatch, backend, [])
    monkeypatch.setattr(_lazy_adam, "_sound", {})
    if faulty:
        monkeypatch.setattr(_lazy_adam, "_update_by_kernel", lambda *_: None)
    start, steps = torch.randn(30, 6), list(batches((30, 6), 20, torch.float32))
    if faulty:
        with pytest.warns(UserWarning, match="LazyAdam kernel differs from the reference") as caught:
            found = stepped_on(device, start, steps)
        assert len(caught) == 1
    else:
        found = stepped_on(device, start, steps)
    assert list(_lazy_adam._sound.values()) == [not faulty]
    torch.testing.assert_close(found, by_hand(start, steps, 0.1).float())


def test_a_graph_replays_whole_steps(backend, device):
    """Capture fails on any synchronisation, and a count of steps kept on the host would not advance."""
    if backend.name != "cuda":
        pytest.skip("needs a GPU, and --backend cuda")
    start, steps = torch.randn(900, 10), list(batches((900, 10), 1500, torch.float32, steps=4))
    table = nn.Parameter(start.to(device))
    table.grad = sparse(*(tensor.to(device) for tensor in steps[0]), table.shape)
    optimizer, graph = LazyAdam([table], 0.1), torch.cuda.CUDAGraph()
    optimizer.step()
    with torch.cuda.graph(graph):
        optimizer.step()
    for rows, values in steps[1:]:
        table.grad._indices().copy_(rows[None])
        table.grad._values().copy_(values)
        graph.replay()
    torch.testing.assert_close(table.detach().cpu().double(), by_hand(start, steps, 0.1), rtol=0, atol=2e-5)
