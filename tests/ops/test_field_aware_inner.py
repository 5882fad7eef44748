"""What sets `field_aware_inner` apart: it looks up ids, in one table or several, and has sparse gradients."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import fastctr
from fastctr import ops, reference
from fastctr._catalog import CATALOG
from tests.support.accuracy import assert_agree, assert_same_bits, check_kernels, draw_for
from tests.support.backend import deterministic
from tests.support.case import draw
from tests.support.probes import kernels_called, peak_bytes
from tests.support.shapes import FEW, MANY, configure

ROW = CATALOG["field_aware_inner"]
KERNELS = {"field_aware_inner", "field_aware_inner_backward"}
SPARSE = partial(ops.field_aware_inner, sparse=True)
GENERAL = {"values": True, "mixed": True}

each_table = pytest.mark.parametrize("split", [False, True], ids=["packed", "list"])
each_route = pytest.mark.parametrize(
    "route", [nullcontext, fastctr.use_reference], ids=["kernel", "reference"]
)


def config(sizes=FEW, **options):
    return configure(ROW, sizes, options)


def tables_of(case):
    return [name for name in case.inputs if name.startswith("table")]


@pytest.mark.kernel
def test_a_small_case_in_full(device):
    table = torch.tensor([[[1.0], [2]], [[3], [5]], [[7], [11]]], device=device)
    ids = torch.tensor([[0, 2]], device=device)
    assert ops.field_aware_inner(table, ids).tolist() == [[2 * 7]]
    assert ops.field_aware_inner(table, ids, table.new_tensor([[3, -2]])).tolist() == [[-6 * 2 * 7]]
    pairs = ids.new_tensor([[1, 0, 1], [0, 0, 1]])
    assert ops.field_aware_inner(table, ids, pairs=pairs).tolist() == [[7 * 2, 1 * 1, 11 * 11]]
    assert ops.field_aware_inner(table, ids.new_tensor([[0, 1, 2]]), slots=[2, 1]).tolist() == [[(2 + 5) * 7]]


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("repeated", ["within", "across"])
@each_table
def test_repeated_ids(backend, split, repeated, dtype):
    case = draw_for(backend, ROW, config(MANY, split=split, **GENERAL), dtype)
    ids = case.inputs["ids"]
    ids.copy_((ids[:, :1] if repeated == "within" else ids[:1]).clone())
    check_kernels(backend, [case])


@pytest.mark.kernel
@pytest.mark.large
@pytest.mark.parametrize("sparse", [False, True])
def test_one_id_70000_times(backend, sparse):
    """Held to the floor alone: the reference's own running sum is too far off to be the measure."""
    case = draw_for(backend, ROW, config({"batch": 70_000, "fields": 3}, values=True), torch.float32)
    case.inputs["ids"][:, 1] = 4
    exact = case.to(torch.float64).run(ROW.reference)
    for variant in backend.variants(torch.float32):
        with variant.active(), deterministic(backend.name != "cpu"):
            found = case.run(partial(ROW.op, sparse=sparse))
        for name in exact:
            assert (found[name] - exact[name]).norm() <= 8 * 2**-23 * exact[name].norm(), (name, variant)


@pytest.mark.kernel
def test_nan_in_a_row_reaches_only_the_samples_that_look_it_up(device):
    case = draw(ROW, config(MANY), device=device)
    clean, row = case.run(ROW.op)["result"], case.inputs["ids"][0, 0]
    sick = (case.inputs["ids"] == row).any(1)
    case.inputs["table"][row] = torch.nan
    found = case.run(ROW.op)["result"]
    assert 0 < sick.sum() < len(sick)
    assert torch.equal(found.isnan().any(1), sick)
    assert torch.equal(found[~sick], clean[~sick])


@pytest.mark.kernel
def test_rows_past_two_to_the_31(device):
    """Only the last rows of the table are touched, so the others cost no memory."""
    case = draw(ROW, config(values=True), torch.bfloat16, device)
    small, first = case.inputs["table"], 2**31 // case.inputs["table"][0].numel() + 1
    table = small.new_empty(first + len(small), *small.shape[1:])
    table[first:] = small
    found = SPARSE(table.requires_grad_(), case.inputs["ids"] + first, case.inputs["values"])
    (grad,) = torch.autograd.grad(found, table, case.grads["result"])
    grad, expected = grad.coalesce(), case.run(ROW.op)
    torch.testing.assert_close(found, expected["result"])
    torch.testing.assert_close(grad.values(), expected["grad of table"][grad.indices()[0] - first])


@each_route
def test_int32_ids_and_pairs(device, route):
    case = draw(ROW, config(**GENERAL), device=device)
    narrow = case.map(lambda _, t: t if t.is_floating_point() else t.int())
    with route():
        assert_agree(narrow.run(ROW.op), case.run(ROW.reference))


@pytest.mark.kernel
@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "limit", "bad"),
    [("ids", 11, 11), ("ids", 11, -1), ("ids", 11, 2**32), ("pairs", 5, 5), ("pairs", 5, -1)],
)
@each_table
def test_an_index_out_of_range(split, name, limit, bad):
    case = draw(ROW, config(split=split, **GENERAL))
    case.inputs[name][1, 4] = bad
    with pytest.raises(IndexError) as error:
        case.run(ROW.op)
    assert str(error.value) == f"field_aware_inner: {name}[1, 4] must be in [0, {limit}), got {bad}"
    with pytest.raises(IndexError):
        case.run(ROW.reference)


@pytest.mark.kernel
@pytest.mark.parametrize("op", [ROW.op, SPARSE], ids=["dense", "sparse"])
def test_a_list_with_some_tables_frozen(device, op):
    case = draw(ROW, config(split=True, **GENERAL), device=device)
    wanted = ["table[1]", "table[3]", "values"]
    assert_agree(case.run(op, wanted), case.run(ROW.reference, wanted))


@pytest.mark.parametrize("container", [list, tuple, torch.nn.ParameterList])
def test_a_sequence_of_tables_is_the_packed_table(device, container):
    case = draw(ROW, config(), device=device)
    table, ids = case.inputs["table"], case.inputs["ids"]
    found = ops.field_aware_inner(container(table.unbind(1)), ids)
    assert_agree([found], [reference.field_aware_inner(table, ids)])


@pytest.mark.kernel
@pytest.mark.parametrize("pairs", [[[], []], [[3], [1]], [[2] * 70, [2] * 70]], ids=["none", "one", "same"])
def test_chosen_pairs(device, pairs):
    case = draw(ROW, config(**GENERAL), device=device)
    case.inputs["pairs"] = case.inputs["ids"].new_tensor(pairs)
    case.grads["result"] = torch.randn_like(ROW.reference(**case.arguments()))
    assert_agree(case.run(ROW.op), case.run(ROW.reference))


def test_a_slot_with_value_zero_is_padding(device):
    case = draw(ROW, config(values=True), device=device)
    table, ids, values = case.inputs.values()
    padded = [torch.cat([t, t.new_zeros(len(t), 2)], 1) for t in (ids, values)]
    found = ops.field_aware_inner(table, *padded, slots=[1, 1, 1, 1, 3])
    assert_agree([found], [reference.field_aware_inner(table, ids, values)])


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", [FEW | {"batch": 0}, FEW, MANY], ids=["empty", "few", "many"])
@each_table
def test_the_sparse_gradient_has_the_dense_ones_rows_once_each(backend, split, sizes, dtype):
    case = draw_for(backend, ROW, config(sizes | {"rows": 500}, split=split, **GENERAL), dtype)
    with deterministic(backend.name != "cpu"):
        assert_same_bits(case.run(SPARSE), case.run(ROW.op), "sparse")
    leaves = case.leaves()
    *of_tables, of_values = torch.autograd.grad(case.bind(SPARSE)(*leaves), leaves, case.grads["result"])
    assert not of_values.is_sparse
    for grad in of_tables:
        assert grad.is_cuda or grad.is_coalesced()  # tests/cuda/test_sparse_step.py has a GPU's layout
        assert torch.equal(grad.coalesce().indices(), case.inputs["ids"].unique()[None])


@each_route
@each_table
def test_sparse_adam_moves_just_the_rows_that_were_looked_up(device, split, route):
    case = draw(ROW, config(FEW | {"rows": 500}, split=split, **GENERAL), device=device)
    names, used = tables_of(case), case.inputs["ids"].unique()

    def trained(op, optimizer):
        tables = [case.inputs[name].clone().requires_grad_() for name in names]
        optimizer = optimizer(tables, lr=0.1, eps=1e-100)  # the two optimizers place eps differently
        for _ in range(3):
            optimizer.zero_grad()
            case.bind(op, names)(*tables)[0].square().sum().backward()
            optimizer.step()
        return tables

    with route():
        tables = trained(SPARSE, torch.optim.SparseAdam)
    torch.testing.assert_close(tables, trained(ROW.reference, torch.optim.Adam))
    for name, table in zip(names, tables, strict=True):
        moved = (table != case.inputs[name]).flatten(1).any(1).nonzero()
        assert len(moved) > 0
        assert torch.isin(moved, used).all()


@each_table
def test_sparse_under_a_gradient_penalty(device, split):
    case = draw(ROW, config(split=split, **GENERAL), device=device)

    def penalised(op):
        leaves = case.leaves()
        loss = case.bind(op)(*leaves)[0].square().sum()
        (slope,) = torch.autograd.grad(loss, leaves[-1], create_graph=True)
        return [grad.to_dense() for grad in torch.autograd.grad(loss + slope.square().sum(), leaves)]

    assert_agree(penalised(SPARSE), penalised(ROW.reference))


@each_table
def test_sparse_under_compile_breaks_the_graph_and_stays_sparse(device, split):
    torch.compiler.reset()
    case = draw(ROW, config(split=split, **GENERAL), device=device)
    bound = case.bind(SPARSE)
    compiled = torch.compile(lambda *leaves: (bound(*leaves)[0].sin(),), backend="aot_eager")
    assert_agree(case.run_bound(compiled), case.run(lambda **arguments: ROW.reference(**arguments).sin()))
    leaves = case.leaves()
    with kernels_called() as names:
        compiled(*leaves)[0].sum().backward()
    assert names == KERNELS | ({"sort_rows_"} if device.type == "cpu" else set())
    assert leaves[0].grad.is_sparse


@pytest.mark.parametrize("autocast", [False, True])
@each_table
def test_sparse_memory_does_not_grow_with_the_table(device, split, autocast):
    """Under autocast too, which would otherwise copy the table."""
    case = draw(ROW, config(MANY, split=split, values=True), torch.float32, device)

    def peak(repeats):
        grown = case.map(lambda name, t: torch.cat([t] * repeats) if name in tables_of(case) else t)
        leaves = grown.leaves(tables_of(case)[:2])
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return peak_bytes(lambda: grown.bind(SPARSE)(*leaves)[0].sum().backward(), device)

    # On a GPU the gradient has a row for each lookup, once the table has as many.
    least = 1 if device.type == "cpu" else math.ceil(case.inputs["ids"].numel() / MANY["rows"])
    peak(least)  # what a first call allocates once is not the table's
    assert peak(200) <= peak(least)


@each_table
def test_autocast_does_not_copy_the_table(device, split):
    case = draw(ROW, config(FEW | {"rows": 50_000}, split=split), torch.float32, device)
    with torch.autocast(device.type, torch.bfloat16):
        assert ROW.op(**case.arguments()).dtype == torch.bfloat16
        assert peak_bytes(lambda: ROW.op(**case.arguments()), device) < 50_000


@pytest.mark.cpu_only
@pytest.mark.parametrize("rows", [1, 7, 3000, 300_000])
@pytest.mark.parametrize("batch", [1, 5, 1500])
def test_the_kernels_own_sort_gives_the_bits_of_torchs(batch, rows):
    """The kernel sorts contiguous ids, in one pass to five. Torch sorts them for a sparse gradient."""
    table, ids = torch.randn(rows, 3, 1, requires_grad=True), torch.randint(rows, (batch, 3))
    dense, sparse = (torch.autograd.grad(op(table, ids).sum(), table)[0] for op in (ROW.op, SPARSE))
    assert torch.equal(dense, sparse.to_dense())
