import copy

import pytest
import torch
from torch import nn

import fastctr
from fastctr.training import LazyAdam
from tests.support.backend import use_threads

pytestmark = pytest.mark.cpu_only


def sparse(rows, values, shape):
    return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)


def batches(shape, count, dtype, steps=3):
    """Skewed rows, so that some repeat hundreds of times and most never come."""
    for _ in range(steps):
        yield (torch.rand(count) ** 6 * shape[0]).long(), torch.randn(count, *shape[1:]).to(dtype)


def by_hand(table, steps, lr):
    table = table.double().clone()
    mean, square = torch.zeros_like(table), torch.zeros_like(table)
    for t, (rows, values) in enumerate(steps, 1):
        g, r = torch.zeros_like(table).index_add_(0, rows, values.double()), rows.unique()
        mean[r] = 0.9 * mean[r] + 0.1 * g[r]
        square[r] = 0.999 * square[r] + 0.001 * g[r] ** 2
        table[r] -= lr * mean[r] / (1 - 0.9**t) / ((square[r] / (1 - 0.999**t)).sqrt() + 1e-8)
    return table


def stepped(start, steps, lr=0.1):
    table = nn.Parameter(start.clone())
    optimizer = LazyAdam([table], lr)
    for rows, values in steps:
        table.grad = sparse(rows, values, table.shape)
        optimizer.step()
    return table.detach()


@pytest.mark.kernel
@pytest.mark.parametrize("shape", [(1, 1), (50,), (900, 1), (900, 10), (3000, 16), (40, 37), (60, 7, 4)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_sparse_steps_follow_the_formula(backend, shape, dtype):
    start, steps = torch.randn(shape).to(dtype), list(batches(shape, 1500, dtype))
    tolerance = {torch.float32: 2e-5, torch.float64: 1e-12, torch.bfloat16: 4e-2}[dtype]
    untouched = torch.ones(shape[0], dtype=torch.bool).index_fill_(0, torch.cat([s[0] for s in steps]), False)
    with fastctr.use_reference():
        results = [stepped(start, steps)]
    for variant in backend.variants(dtype):
        with variant.active():
            results.append(stepped(start, steps))
    for result in results:
        torch.testing.assert_close(result.double(), by_hand(start, steps, 0.1), rtol=0, atol=tolerance)
        assert torch.equal(result[untouched], start[untouched])


def test_the_bits_do_not_depend_on_the_threads():
    start, steps = torch.randn(20_000, 16), list(batches((20_000, 16), 30_000, torch.float32, steps=2))
    with use_threads(1):
        on_one = stepped(start, steps)
    with use_threads(3):
        assert torch.equal(stepped(start, steps), on_one)


def test_a_transposed_table_and_an_empty_batch():
    start, steps = torch.randn(6, 30).T, list(batches((30, 6), 20, torch.float32))
    steps.insert(1, (torch.zeros(0, dtype=torch.int64), torch.zeros(0, 6)))
    torch.testing.assert_close(stepped(start, steps), by_hand(start, steps, 0.1).float())


def train(model, optimizer, ids, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(ids).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(("name", "options"), [("DeepFM", {"hidden": (4,), "dropout": 0.0}), ("FFM", {})])
def test_it_is_adam_where_every_batch_has_the_same_rows(name, options):
    lazy, dense = (
        getattr(fastctr.models, name)([5, 7, 3], sparse=s, **options).double() for s in (True, False)
    )
    dense.load_state_dict(lazy.state_dict())
    ids = torch.randint(3, (9, 3))
    train(lazy, LazyAdam(lazy.parameters(), 0.01), ids, 4)
    train(dense, torch.optim.Adam(dense.parameters(), 0.01), ids, 4)
    torch.testing.assert_close(lazy.state_dict(), dense.state_dict())


def test_a_run_goes_on_from_a_saved_state():
    model, ids = fastctr.models.FM([5, 7], sparse=True), torch.randint(5, (9, 2))
    optimizer = LazyAdam(model.parameters(), 0.01)
    train(model, optimizer, ids, 2)
    twin = copy.deepcopy(model)
    resumed = LazyAdam(twin.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer, ids, 2)
    train(twin, resumed, ids, 2)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("row", [-1, 4])
def test_a_bad_row_changes_no_weight(row):
    table = nn.Parameter(torch.ones(4, 2))
    table.grad = sparse(torch.tensor([0, row]), torch.ones(2, 2), table.shape)
    with pytest.raises(IndexError, match=rf"rows must be in \[0, 4\), got {row}"):
        LazyAdam([table]).step()
    assert table.eq(1).all()


@pytest.mark.parametrize("options", [{"lr": -1}, {"eps": float("nan")}, {"betas": (0.9, 1)}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        LazyAdam([nn.Parameter(torch.ones(1))], **options)


def test_an_option_of_adam_that_it_lacks_is_not_ignored():
    with pytest.raises(ValueError, match="weight_decay is not supported"):
        LazyAdam([{"params": [nn.Parameter(torch.ones(1))], "weight_decay": 0.1}]).step()
