"""Buffers of indices that follow from a model's options, and so are not in its `state_dict`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


class WithIndices(nn.Module):
    """A module whose index buffers outlive `to_empty` and `type`, which would leave other numbers in them."""

    _index_lists: Mapping[str, list[Any]] = {}

    def _register_indices(self, **indices: list[Any]) -> None:
        self._index_lists = indices
        for name, numbers in indices.items():
            self.register_buffer(name, torch.tensor(numbers), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = {name: getattr(self, name) for name in self._index_lists}
        super()._apply(fn, recurse)
        for name, numbers in self._index_lists.items():
            if (buffer := getattr(self, name)) is not before[name]:
                setattr(self, name, torch.tensor(numbers, device=buffer.device))
        return self

    def _leave_meta(self, device: torch.device) -> None:
        for name, numbers in self._index_lists.items():
            if getattr(self, name).is_meta:
                setattr(self, name, torch.tensor(numbers, device=device))


def indices_follow_the_weights(owner: nn.Module, _: object) -> None:
    """A hook for `load_state_dict(assign=True)`, which takes only the saved tensors off the meta device."""
    weight = next(owner.parameters(), None)
    if weight is None:
        return
    for module in owner.modules():
        if isinstance(module, WithIndices):
            module._leave_meta(weight.device)
