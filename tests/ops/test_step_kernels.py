"""The CPU kernels for the rest of a step, against plain PyTorch in float64."""

import pytest
import torch
from torch.nn import functional

import fastctr
from fastctr.ops._step.field_lookup import Layout, field_lookup
from fastctr.ops._step.gru_cell import gru_cell
from fastctr.ops._step.norm_relu_dropout import norm_relu_dropout
from fastctr.ops._step.rows import coalesced, sort_rows, summed_rows
from fastctr.training._engine.optimizers import RowAdagrad
from tests.support.backend import use_threads

pytestmark = [pytest.mark.cpu_only, pytest.mark.kernel]
WIDTHS = [1, 3, 4, 10, 16, 37]


@pytest.fixture(params=[torch.float32, torch.float64], ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def check(backend, dtype):
    """Compares `run(dtype)` on each instruction set with `expected`, and on two numbers of threads."""

    def compare(run, expected):
        tolerance = 2e-5 if dtype == torch.float32 else 1e-11
        for variant in backend.variants(dtype):
            with variant.active():
                with use_threads(1):
                    alone = run(dtype)
                with use_threads(3):
                    torch.testing.assert_close(run(dtype), alone, rtol=0, atol=0)
            for found, wanted in zip(alone, expected, strict=True):
                scale = float(wanted.abs().max()) if wanted.numel() else 0
                torch.testing.assert_close(found.double(), wanted, rtol=0, atol=tolerance * scale)

    return compare


def with_gradients(fn, inputs, dtype):
    leaves = [each.to(dtype).clone().requires_grad_() for each in inputs]
    result = fn(*leaves)
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
    return [result.detach(), *(grad.to_dense() for grad in torch.autograd.grad(result, leaves, upstream))]


def skewed_rows(length, count):
    """A few rows come very often, and most once or never."""
    return (length ** torch.rand(count)).long() - 1


def layout_of(sizes, slots):
    sizes, counts = torch.tensor(sizes), torch.tensor(slots)
    ends = sizes.cumsum(0)
    return Layout((ends - sizes).repeat_interleave(counts), (ends - 1).repeat_interleave(counts), slots)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    ("batch", "slots", "scaled", "sparse"),
    [
        (1, [1, 1, 1], False, True),
        (0, [1, 2, 1], True, False),
        (300, [1, 40, 2], True, True),
        (70, [3], True, False),
    ],
)
def test_the_lookup(width, batch, slots, scaled, sparse, check):
    layout = layout_of([7, 1, 90][: len(slots)], slots)
    ids = (torch.rand(batch, 2 * sum(slots))[:, : sum(slots)] * (layout.lasts - layout.starts + 1)).long()
    inputs = [torch.randn(int(layout.lasts[-1]) + 1, width), *[torch.randn(ids.shape)] * scaled]

    def plain(table, values=None):
        e = table[ids + layout.starts] * (1 if values is None else values[..., None])
        return torch.stack([part.sum(1) for part in e.split(slots, 1)], 1)

    def fused(table, values=None):
        return field_lookup(table, ids, values, layout, sparse)

    check(lambda dtype: with_gradients(fused, inputs, dtype), with_gradients(plain, inputs, torch.float64))


@pytest.mark.parametrize("bad", [-1, 7, 2**63 - 1, -(2**63)])
def test_the_lookup_refuses_an_id_outside_its_field(bad):
    ids = torch.zeros(5000, 2, dtype=torch.int64)
    ids[4999, 0] = bad
    with pytest.raises(IndexError):
        field_lookup(torch.randn(20, 8), ids, None, layout_of([7, 13], [1, 1]), False)
    with pytest.raises(ValueError, match="must lie in the table"):
        field_lookup(torch.randn(19, 8), ids[:1], None, layout_of([7, 13], [1, 1]), False)


def test_the_lookup_has_second_order_gradients():
    layout, ids = layout_of([3, 4], [2, 1]), torch.tensor([[0, 0, 3], [2, 1, 3]])
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((7, 2), (2, 3))]

    def fused(table, values):
        return field_lookup(table, ids, values, layout, False)

    assert torch.autograd.gradcheck(fused, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fused, inputs)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("count", [1, 5000])
def test_sums_of_rows_and_adagrad(width, count, check):
    rows, grad, start = skewed_rows(3000, count), torch.randn(count, width), torch.randn(3000, width)

    def run(dtype):
        table = start.to(dtype).clone()
        table.grad = torch.sparse_coo_tensor(rows[None], grad.to(dtype), table.shape, check_invariants=True)
        merged = coalesced(table, table.grad)
        assert merged.indices()[0].equal(rows.unique())
        optimizer = RowAdagrad([table], 0.5, 2.0)
        optimizer.step()
        optimizer.step()
        return [summed_rows(3000, rows, grad.to(dtype)), merged.to_dense(), table]

    g = torch.zeros(3000, width).double().index_add(0, rows, grad.double())
    check(run, [g, g, start - 0.5 * g / (2 + g**2).sqrt() - 0.5 * g / (2 + 2 * g**2).sqrt()])


@pytest.mark.parametrize(("length", "count"), [(1, 3), (50, 0), (3000, 5000), (2**40, 100)])
def test_the_sort_is_stable(length, count):
    rows = skewed_rows(length, count).clamp(0, length - 1)
    order, targets, distinct = sort_rows(torch.zeros(1).expand(length), rows)
    expected = rows.sort(stable=True)
    assert order.equal(expected.indices)
    assert distinct.equal(rows.unique())
    assert distinct[targets].equal(expected.values)


@pytest.mark.parametrize("bad", [-1, 4])
def test_a_row_outside_the_table_changes_nothing(bad):
    table, sums, rows = torch.ones(4, 2), torch.ones(4, 2), torch.tensor([0, bad])
    with pytest.raises(IndexError, match=rf"rows must be in \[0, 4\), got {bad}"):
        torch.ops.fastctr.row_adagrad_(table, sums, rows, torch.ones(2, 2), 0.1)
    assert table.eq(1).all()
    with pytest.raises(IndexError):
        sort_rows(table, rows)


def seeded_activation(rate):
    def run(x, weight=None, bias=None):
        torch.manual_seed(5)
        return norm_relu_dropout(x, weight, bias, 1e-3, rate)[0]

    return run


@pytest.mark.parametrize(("batch", "width"), [(3, 1), (17, 7), (33, 16), (600, 85)])
@pytest.mark.parametrize(("normalised", "rate"), [(True, 0.0), (True, 0.3), (False, 0.5)])
def test_the_activation(batch, width, normalised, rate, check):
    inputs = [torch.randn(batch, width) * 2 + 1, *torch.randn(2 * normalised, width)]
    with fastctr.use_reference():
        expected = with_gradients(seeded_activation(rate), inputs, torch.float64)
    check(lambda dtype: with_gradients(seeded_activation(rate), inputs, dtype), expected)


def test_the_activation_is_torchs_batch_norm_far_from_zero_too():
    x, (weight, bias) = torch.randn(4000, 20) + 1000, torch.randn(2, 20)
    result, (mean, variance) = norm_relu_dropout(x, weight, bias, 1e-5, 0)
    expected = functional.batch_norm(
        x.double(), None, None, weight.double(), bias.double(), training=True
    ).relu()
    torch.testing.assert_close(result.double(), expected, rtol=0, atol=5e-4)
    torch.testing.assert_close((variance, mean), torch.var_mean(x, 0, correction=0))


def test_the_activation_has_second_order_gradients_and_keeps_a_nan():
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 3), 3, 3)]
    assert torch.autograd.gradcheck(seeded_activation(0.3), inputs)
    assert torch.autograd.gradgradcheck(seeded_activation(0.3), inputs)
    assert seeded_activation(0.5)(torch.full((4, 20), torch.nan)).isnan().all()


def test_the_mask_is_uniform_and_its_rows_columns_and_calls_are_independent():
    first, second = (norm_relu_dropout(torch.ones(512, 512), None, None, 0, 0.2)[0] for _ in range(2))
    assert first.unique().tolist() == [0, 1.25]
    first, second = (first - 1) / 0.5, (second - 1) / 0.5  # of mean 0 and deviation 1
    assert first.mean().abs() < 4 / 512
    assert first.mean(0).std() == first.mean(0).std().clamp(0.85 / 512**0.5, 1.15 / 512**0.5)
    for other in (second, first.roll(1, 0), first.roll(1, 1), first.roll(16, 1), first.T.triu(1)):
        assert (first * other).mean().abs() < 4 / 512


def gru_inputs(batch, width, spread=1.0):
    weights = torch.randn(2, 3 * width, width) / width**0.5
    return [*torch.randn(2, batch, width) * spread, *weights, *torch.randn(2, 3 * width) * min(spread, 1)]


@pytest.mark.parametrize(
    ("batch", "width", "spread"),
    [(0, 4, 1), (1, 1, 1), (7, 10, 1), (29, 16, 1e-4), (150, 37, 10), (2500, 3, 1), (5, 96, 1)],
)
def test_the_gru_is_torchs(batch, width, spread, check):
    inputs = gru_inputs(batch, width, spread)
    expected = with_gradients(torch.gru_cell, inputs, torch.float64)
    check(lambda dtype: with_gradients(gru_cell, inputs, dtype), expected)
    with torch.no_grad():
        check(lambda dtype: [gru_cell(*(each.to(dtype) for each in inputs))], expected[:1])


def test_the_gru_has_second_order_gradients_and_saturates():
    inputs = [each.double().requires_grad_() for each in gru_inputs(3, 2)]
    assert torch.autograd.gradcheck(gru_cell, inputs)
    assert torch.autograd.gradgradcheck(gru_cell, inputs)
    x, h, *parameters = gru_inputs(9, 5)
    x[0, 0], x[1:] = torch.nan, x[1:] * 1e30
    torch.testing.assert_close(gru_cell(x, h, *parameters), torch.gru_cell(x, h, *parameters), equal_nan=True)
