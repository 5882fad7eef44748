"""From ids, each counted within its field, to the rows of a table that holds one field after another.

The range check reads the data, so under a compiler or a `torch.func` transform it runs as an op.
"""

import json
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..ops._dispatch import _mode, transformed
from ._checks import require_integers, require_tensor
from ._field import Field, row_counts
from ._indices import WithIndices


def _rows_or_end(ids: Tensor, starts: Tensor, lasts: Tensor, names: str) -> Tensor:
    """Sends a bad id past the table's end, where the lookup fails: on CUDA, by a device assertion."""
    rows = ids + starts
    return torch.where((rows >= starts) & (rows <= lasts), rows, lasts.max() + 1)


def _rows(ids: Tensor, starts: Tensor, lasts: Tensor, names: str) -> Tensor:
    """ids [...,S]; each column's first and last row, [S] twice; each column's field, as JSON."""
    ids = ids.contiguous()
    if not ids.is_cpu:
        return _rows_or_end(ids, starts, lasts, names)
    rows = ids + starts
    if not torch.equal(rows, allowed := rows.clamp(starts, lasts)):
        index = (rows != allowed).nonzero()[0].tolist()
        column = index[-1] if len(starts) > 1 else 0
        name, size = json.loads(names)[column], int((lasts - starts)[column]) + 1
        raise IndexError(
            f"ids of field {name!r} must be in [0, {size}), got {int(ids[tuple(index)])} at {index}"
        )
    return rows


def _batched_rows(
    info: Any, dims: Sequence[int | None], ids: Tensor, starts: Tensor, lasts: Tensor, names: str
) -> tuple[Tensor, int | None]:
    # The members of an ensemble stack their buffers, which are all alike.
    starts, lasts = (
        t if dim is None else t.select(dim, 0) for t, dim in ((starts, dims[1]), (lasts, dims[2]))
    )
    if dims[0] is None:
        return _op(ids, starts, lasts, names), None
    return _op(ids.movedim(dims[0], 0), starts, lasts, names), 0


_library = torch.library.Library("fastctr", "FRAGMENT")
_library.define("table_rows(Tensor ids, Tensor starts, Tensor lasts, str names) -> Tensor")
_library.impl("table_rows", _rows, "CompositeExplicitAutograd")
_op = torch.ops.fastctr.table_rows.default
torch.library.register_fake(_op, lambda ids, *_: ids.new_empty(ids.shape), lib=_library)
torch.library.register_vmap(_op, _batched_rows, lib=_library)


def first_rows(fields: Sequence[Field]) -> list[int]:
    """Where each field starts in a table. A sequence starts where its candidate does."""
    ends = accumulate(row_counts(fields), initial=0)
    starts = {field.name: start for field, start in zip(fields, ends, strict=False)}
    return [starts[field.name if field.sequence_of is None else field.sequence_of] for field in fields]


class FieldOffsets(WithIndices):
    """Checked ids -> int64 rows, both [B,slots], or of any shape where there is just one slot."""

    starts: Tensor
    lasts: Tensor

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__()
        columns = [
            (f, start) for f, start in zip(fields, first_rows(fields), strict=True) for _ in range(f.slots)
        ]
        self.names = json.dumps([field.name for field, _ in columns])
        self.slots = len(columns)
        self.layout = ", ".join(f.name if f.slots == 1 else f"{f.name} x{f.slots}" for f in fields)
        self._register_indices(
            starts=[start for _, start in columns], lasts=[start + f.size - 1 for f, start in columns]
        )

    def forward(self, ids: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            plain = _mode.reference or torch.onnx.is_in_onnx_export()  # the graph must hold no op of ours
            route = _rows_or_end if plain else _op
        else:
            route = _op if transformed() or type(ids) is not Tensor else _rows
        return route(ids.long(), self.starts, self.lasts, self.names)

    def check_layout(self, owner: object, ids: Tensor, values: Tensor | None) -> None:
        """ids and values are [B,slots] on our device. An error starts with the name of the owner's class."""
        if torch.jit.is_tracing():  # where sizes are tensors
            return
        device = self.starts.device
        require_integers(owner, "ids", ids)
        require_tensor(owner, "ids", ids, device)
        if values is not None:
            require_tensor(owner, "values", values, device)
        if ids.dim() != 2 or ids.shape[1] != self.slots:
            raise ValueError(
                f"{type(owner).__name__}: ids must be [B, {self.slots}] for {self.layout}, "
                f"got {list(ids.shape)}"
            )
        if values is not None and values.shape != ids.shape:
            raise ValueError(
                f"{type(owner).__name__}: values must be {list(ids.shape)} for {self.layout}, "
                f"got {list(values.shape)}"
            )

    def check_range(self, ids: Tensor) -> None:
        """For ids whose rows are not wanted. It checks nothing in a graph or off the CPU."""
        if ids.is_cpu and not torch.compiler.is_compiling() and not torch.jit.is_tracing():
            self(ids)
