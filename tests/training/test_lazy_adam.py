import copy
from contextlib import nullcontext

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


SHAPE = (6, 4, 3, 5)
# Each is a view of a flat buffer that is larger than it.
LAYOUTS = {
    "contiguous": lambda flat: flat[3:363].view(SHAPE),
    "reversed axes": lambda flat: flat[:360].view(SHAPE[::-1]).permute(3, 2, 1, 0),
    "channels last": lambda flat: flat[:360].view(6, 3, 5, 4).permute(0, 3, 1, 2),
    "every other row": lambda flat: flat[:720].view(12, 4, 3, 5)[::2],
    "some columns": lambda flat: flat[:720].view(6, 4, 3, 10)[..., 1:6],
}
OVERLAPPING = {
    "expanded": lambda flat: flat[:5].expand(SHAPE),
    "windows": lambda flat: flat.as_strided(SHAPE, (7, 3, 2, 1)),
}
each_kind_of_gradient = pytest.mark.parametrize("is_sparse", [False, True], ids=["dense", "sparse"])
each_narrow_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


def step_all_rows(optimizer, grad, is_sparse=False):
    [parameter] = optimizer.param_groups[0]["params"]
    parameter.grad = sparse(torch.arange(len(grad)), grad, grad.shape) if is_sparse else grad
    optimizer.step()


def on_copy_of(start, kind=LazyAdam, **options):
    parameter = nn.Parameter(start.detach().clone(memory_format=torch.contiguous_format))
    return parameter, kind([parameter], **options)


@each_kind_of_gradient
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_parameter_and_gradient_steps_like_adam(layout, is_sparse):
    flat = torch.randn(800)
    expected = flat.clone()
    ours = LazyAdam([nn.Parameter(LAYOUTS[layout](flat))], lr=0.1)
    twin, theirs = on_copy_of(LAYOUTS[layout](flat), torch.optim.Adam, lr=0.1)
    for view in (LAYOUTS | OVERLAPPING).values():
        grad = view(torch.randn(800))
        step_all_rows(ours, grad, is_sparse)
        step_all_rows(theirs, grad.contiguous())
    LAYOUTS[layout](expected).copy_(twin.detach())
    torch.testing.assert_close(flat, expected)


@each_kind_of_gradient
@pytest.mark.parametrize("layout", OVERLAPPING)
def test_a_parameter_that_overlaps_itself_is_refused_before_any_update(layout, is_sparse):
    plain, flat = nn.Parameter(torch.ones(SHAPE)), torch.ones(800)
    overlapping = nn.Parameter(OVERLAPPING[layout](flat))
    plain.grad = overlapping.grad = torch.ones(SHAPE).to_sparse(1) if is_sparse else torch.ones(SHAPE)
    with pytest.raises(ValueError, match="must not overlap itself"):
        LazyAdam([{"params": [plain]}, {"params": [overlapping]}]).step()
    assert plain.eq(1).all()
    assert flat.eq(1).all()


@pytest.mark.kernel
@each_kind_of_gradient
@each_narrow_dtype
@pytest.mark.parametrize("route", [nullcontext, fastctr.use_reference])
def test_a_narrow_parameter_has_the_moments_of_a_float32_one(dtype, is_sparse, route):
    narrow, ours = on_copy_of(torch.zeros(5, 37, dtype=dtype))
    wide, theirs = on_copy_of(torch.zeros(5, 37), torch.optim.Adam)
    for scale in (1e-4, 0, 1e-5, 0):  # the squares are below float16's least number
        grad = (scale * torch.randn(5, 37)).to(dtype)
        with route():
            step_all_rows(ours, grad, is_sparse)
        step_all_rows(theirs, grad.float())
    for name, size in (("exp_avg", 1e-5), ("exp_avg_sq", 1e-11)):
        torch.testing.assert_close(ours.state[narrow][name] / size, theirs.state[wide][name] / size)
    torch.testing.assert_close(narrow.float(), wide, rtol=0, atol=0.01 * torch.finfo(dtype).eps)


@each_kind_of_gradient
@each_narrow_dtype
def test_a_saved_state_keeps_its_float32_moments(dtype, is_sparse):
    parameter, optimizer = on_copy_of(torch.randn(5, 3).to(dtype))
    step_all_rows(optimizer, (1e-4 * torch.randn(5, 3)).to(dtype), is_sparse)
    twin, resumed = on_copy_of(parameter)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(resumed.state[twin], optimizer.state[parameter], rtol=0, atol=0)


@each_kind_of_gradient
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SparseAdam])
def test_it_goes_on_from_the_state_of_torchs_optimisers(kind, layout, is_sparse):
    parameter, theirs = on_copy_of(torch.randn(SHAPE), kind, lr=0.1, betas=(0.8, 0.9), eps=1e-12)
    for _ in range(2):
        step_all_rows(theirs, torch.randn(SHAPE), kind is torch.optim.SparseAdam)
    saved = copy.deepcopy(theirs.state_dict())
    for name in ("exp_avg", "exp_avg_sq"):
        saved["state"][0][name] = LAYOUTS[layout](torch.zeros(800)).copy_(saved["state"][0][name])
    twin, ours = on_copy_of(parameter)
    ours.load_state_dict(saved)
    grad = torch.randn(SHAPE)
    step_all_rows(theirs, grad, kind is torch.optim.SparseAdam)
    step_all_rows(ours, grad, is_sparse)
    torch.testing.assert_close(twin, parameter)


@each_narrow_dtype
def test_narrow_moments_in_a_saved_state_are_widened(dtype):
    parameter, optimizer = on_copy_of(torch.zeros(3, 2, dtype=dtype))
    ones = torch.ones(3, 2, dtype=dtype)
    group = {"lr": 0.5, "betas": (0.0, 0.0), "eps": 0.0, "fused": True, "params": [0]}
    state = {"step": torch.tensor(7.0), "exp_avg": ones, "exp_avg_sq": ones}
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [group]})
    step_all_rows(optimizer, 2 * ones, is_sparse=True)
    assert parameter.eq(-0.5).all()
    expected = {"step": torch.tensor(8.0), "exp_avg": 2 * ones.float(), "exp_avg_sq": 4 * ones.float()}
    torch.testing.assert_close(optimizer.state[parameter], expected)


@each_kind_of_gradient
def test_the_state_follows_a_parameter_that_is_cast_and_laid_out_anew(is_sparse):
    parameter, ours = on_copy_of(torch.randn(SHAPE), lr=0.1)
    twin, theirs = on_copy_of(parameter, torch.optim.Adam, lr=0.1)
    for grad in torch.randn(2, *SHAPE):
        step_all_rows(ours, grad.to(parameter.dtype), is_sparse)
        step_all_rows(theirs, grad)
        parameter.data = parameter.data.to(torch.float64, memory_format=torch.channels_last)
    torch.testing.assert_close(parameter.float(), twin)


def test_the_state_of_another_shape_is_refused():
    _, small = on_copy_of(torch.ones(2, 3))
    step_all_rows(small, torch.ones(2, 3))
    with pytest.raises(ValueError, match=r"exp_avg must be \[4, 3\] like its parameter, got \[2, 3\]"):
        on_copy_of(torch.ones(4, 3))[1].load_state_dict(small.state_dict())
