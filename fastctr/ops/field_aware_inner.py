from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import reference
from . import _devices
from ._dispatch import Arguments, FusedOp, autocast_dtype, transformed
from ._first_call import BATCH, DIM, FIELDS, Draw
from ._shapes import Shapes


def field_aware_inner(
    table: Tensor | Sequence[Tensor],
    ids: Tensor,
    values: Tensor | None = None,
    pairs: Tensor | None = None,
    slots: Sequence[int] | None = None,
    sparse: bool = False,
) -> Tensor:
    """v_i v_j <table[ids_i, j], table[ids_j, i]> for each pair: FFM's and ONN's product, lookup included.

    Args:
        table: [V,F,D], or a list of F tables [V,D]
        ids: [B,F], int32 or int64, each a row of the table
        values: the v, like `ids` in shape; ones by default
        pairs: [2,P], the fields i and j of each pair; all i < j by default
        slots: F counts. Field i then owns that many columns of `ids` and `values`, and sums their vectors.
        sparse: give the table a sparse gradient, in the rows that `ids` names

    Returns:
        [B,P]
    """
    packed = isinstance(table, Tensor) or not isinstance(table, Sequence | torch.nn.ParameterList)
    tables = [table] if packed else list(table)
    if not tables:
        raise ValueError("field_aware_inner: table must not be an empty list")
    # The compiler has no sparse gradients, so the graph breaks here, as it must for a sparse nn.Embedding.
    op = torch.compiler.disable(_op.__call__) if sparse and torch.compiler.is_dynamo_compiling() else _op
    result = op(
        tables, packed, _widen(ids), values, _widen(pairs), None if slots is None else list(slots), sparse
    )
    dtype = isinstance(result, Tensor) and result.dtype != torch.float64 and autocast_dtype(result)
    return result.to(dtype) if dtype else result


@torch.fx.wrap  # a proxy has no dtype yet
def _widen(indices: Tensor | None) -> Tensor | None:
    return indices.long() if isinstance(indices, Tensor) and indices.dtype == torch.int32 else indices


def _reference(
    tables: list[Tensor],
    packed: bool,
    ids: Tensor,
    values: Tensor | None,
    pairs: Tensor | None,
    slots: list[int] | None,
    sparse: bool,
) -> Tensor:
    sparse = sparse and not transformed() and not torch.compiler.is_compiling()
    return reference.field_aware_inner(
        tables[0] if packed else tables, ids, values, pairs, slots or None, sparse
    )


def _shapes(
    tables: list[Tensor],
    packed: bool,
    ids: Tensor,
    values: Tensor | None,
    pairs: Tensor | None,
    slots: list[int] | None,
    sparse: bool,
) -> list[list[int]]:
    shapes = Shapes("field_aware_inner", "table", tables[0])
    if packed:
        shapes.check("table", tables[0], "VFD")
    else:
        shapes.sizes["F"] = len(tables)
        for j, table in enumerate(tables):
            shapes.check(f"table[{j}]", table, "VD")
    if tables[0].numel() == 0:
        shapes.fail("table must not be empty")
    fields = shapes.sizes["F"]
    if slots and len(slots) != fields:
        shapes.fail(f"slots must have {fields} entries, got {len(slots)}")
    for count in slots or ():
        if count < 1:
            shapes.fail(f"slots must be at least 1 each, got {count}")
    shapes.sizes |= {"S": sum(slots) if slots else fields, "T": 2}
    shapes.check("ids", ids, "BS", indices=True)
    if values is not None:
        shapes.check("values", values, "BS")
    if pairs is None:
        shapes.sizes["P"] = fields * (fields - 1) // 2
    else:
        shapes.check("pairs", pairs, "TP", indices=True)
    return [shapes.of("BP")]


def _samples(draw: Draw, tf32: bool) -> list[Arguments]:
    rows = 11
    table, ids = draw(rows, FIELDS, DIM), draw.indices(rows, BATCH, FIELDS)
    return [([table], True, ids, values, None, None, False) for values in (None, draw(BATCH, FIELDS))]


def _padded_unique(sorted_ids: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """`unique_consecutive` and its inverse, padded to `length`, so that no count is read from the device.

    The padding repeats ids of the batch: an optimiser moves every row that is listed, even with a gradient
    of zero. It takes them as they come, since many repeats of one would be summed one after another.
    """
    targets = sorted_ids.diff(prepend=sorted_ids[:1]).ne(0).cumsum(0)
    places = torch.arange(length, device=sorted_ids.device)
    run_starts = torch.searchsorted(targets, places)
    return sorted_ids.index_select(0, run_starts.where(run_starts < len(targets), places)), targets


class _FieldAwareInner(FusedOp):
    def cast(self, tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """Casting the table would cost its whole size, so the result is cast instead."""
        return [t.to(tensors[0].dtype) if t.is_floating_point() else t for t in tensors]

    def gradients(
        self, grad: Tensor, args: Arguments, saved: list[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        tables, _, ids, *_, sparse = args
        if not sparse:
            return super().gradients(grad, args, saved, wanted)
        sorted_ids, order = ids.flatten().sort(stable=True)
        coalesced = _devices.on_host(ids)
        if coalesced:
            rows, targets = sorted_ids.unique_consecutive(return_inverse=True)
        else:
            rows, targets = _padded_unique(sorted_ids, min(ids.numel(), len(tables[0])))
        grads = super().gradients(grad, args, [order, targets, rows], wanted)
        count = sum(wanted[: len(tables)])
        return [
            torch.sparse_coo_tensor(
                rows[None], g, tables[0].shape, is_coalesced=coalesced, check_invariants=False
            )
            for g in grads[:count]
        ] + grads[count:]

    def grad_shapes(self, args: Arguments, saved: list[Tensor]) -> list[Sequence[int]]:
        shapes, count, sparse = super().grad_shapes(args, saved), len(args[0]), args[-1]
        if sparse:
            shapes[:count] = [[saved[2].numel(), *shape[1:]] for shape in shapes[:count]]
        return shapes

    def run_distributed(self, args: Arguments) -> Any:
        tables, *_, sparse = args
        if sparse and torch.is_grad_enabled() and any(table.requires_grad for table in tables):
            raise ValueError(
                "field_aware_inner: sparse must be False with DTensors, whose gradients are dense"
            )
        return super().run_distributed(args)


_op = _FieldAwareInner("field_aware_inner", _reference, _shapes, _samples, batched=("ids", "values"))
