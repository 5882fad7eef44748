from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import ops
from ._layer import Device, parameter, positive_sizes, require_positive


class FieldAwareInner(nn.Module):
    """FFM's table and its pair products: ids and values [B,num_fields] -> [B,P].

    `fastctr.ops.field_aware_inner` describes `pairs`, `slots` and `sparse`.
    """

    pairs: Tensor | None

    def __init__(
        self,
        num_embeddings: int,
        num_fields: int,
        embed_dim: int,
        pairs: Tensor | Sequence[Sequence[int]] | None = None,
        sparse: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        slots: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        require_positive(self, num_embeddings=num_embeddings, num_fields=num_fields, embed_dim=embed_dim)
        self.num_embeddings, self.num_fields, self.embed_dim = num_embeddings, num_fields, embed_dim
        self.sparse, self.slots = sparse, None if slots is None else positive_sizes(self, "slots", slots)
        if self.slots is not None and len(self.slots) != num_fields:
            raise ValueError(f"FieldAwareInner: slots must be {num_fields} positive counts, got {self.slots}")
        self.table = parameter(num_embeddings, num_fields, embed_dim, device=device, dtype=dtype)
        self._pairs = None if pairs is None else _checked(torch.as_tensor(pairs, device="cpu"), num_fields)
        self.out_features = num_fields * (num_fields - 1) // 2 if self._pairs is None else len(self._pairs[0])
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.table, 0, self.embed_dim**-0.5)
        # After `to_empty` the buffer holds nothing, until this or `load_state_dict` fills it.
        pairs = (
            None
            if self._pairs is None
            else torch.tensor(self._pairs, dtype=torch.int64, device=self.table.device)
        )
        self.register_buffer("pairs", pairs)

    def forward(self, ids: Tensor, values: Tensor | None = None) -> Tensor:
        return ops.field_aware_inner(self.table, ids, values, self.pairs, self.slots, self.sparse)

    def extra_repr(self) -> str:
        sizes = (
            f"num_embeddings={self.num_embeddings}, num_fields={self.num_fields}, embed_dim={self.embed_dim}"
        )
        pairs = "" if self.pairs is None else f", pairs=[2, {self.out_features}]"
        slots = "" if self.slots is None else f", slots={self.slots}"
        return f"{sizes}{pairs}, sparse={self.sparse}{slots}"


def _checked(pairs: Tensor, num_fields: int) -> list[list[int]]:
    if pairs.dim() != 2 or len(pairs) != 2 or pairs.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"FieldAwareInner: pairs must be [2, P] of integers, got {list(pairs.shape)} of {pairs.dtype}"
        )
    outside = pairs[(pairs < 0) | (pairs >= num_fields)]
    if len(outside):
        raise ValueError(f"FieldAwareInner: pairs must be in [0, {num_fields}), got {int(outside[0])}")
    return pairs.tolist()
