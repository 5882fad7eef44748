from collections.abc import Sequence

import torch
from torch import Tensor

from ._lookup import lookup
from ._pairs import pair_indices


def field_aware_inner(
    table: Tensor | Sequence[Tensor],
    ids: Tensor,
    values: Tensor | None = None,
    pairs: Tensor | None = None,
    slots: Sequence[int] | None = None,
    sparse: bool = False,
) -> Tensor:
    """v_i v_j <table[ids_i, j], table[ids_j, i]>, by pair: [V,F,D] or F of [V,D], [B,F] twice -> [B,P]."""
    if isinstance(table, Tensor):
        e = lookup(table, ids, sparse)
    else:
        e = torch.stack([lookup(column, ids, sparse) for column in table], dim=2)
    if values is not None:
        e = e * values[:, :, None, None]
    if slots is not None:
        e = torch.stack([field.sum(1) for field in e.split(list(slots), dim=1)], dim=1)
    if pairs is None:
        i, j = pair_indices(e.shape[1], e.device)
    else:  # unlike indexing, `index_select` does not count a negative field from the end
        i, j = (torch.arange(e.shape[1], device=e.device).index_select(0, side) for side in pairs)
    return (e[:, i, j] * e[:, j, i]).sum(2).contiguous()
