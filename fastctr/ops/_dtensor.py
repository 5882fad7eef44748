"""Takes a call's DTensors apart, and puts its results together, so that each rank runs its own samples.

This is imported only once a DTensor has come: `torch.distributed.tensor` is slow to import.
"""

import math
from collections.abc import Mapping
from typing import NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

Placements = tuple[Placement, ...]
# Before, the backward of `to_local` cuts the graph, so a second derivative would silently lack terms.
_HAS_SECOND_ORDER = torch.__version__ >= "2.12"


class BatchSplit:
    """How one call's samples lie on a mesh.

    They are split along each dimension of the mesh on which any argument is sharded by batch. Along the
    others, every rank does the same work.
    """

    def __init__(self, op: str, batched: Mapping[str, Tensor]) -> None:
        self.op = op
        if not batched:
            self._fail("the samples must be a DTensor when a weight is, got no tensor")
        distributed = [self._require_dtensor(name, tensor) for name, tensor in batched.items()]
        self.lead_name, lead = next(iter(batched)), distributed[0]
        self.mesh, self.batch = lead.device_mesh, lead.shape[:1]
        for name, tensor in zip(batched, distributed, strict=True):
            self._require_mesh(name, tensor)
            if tensor.shape[:1] != self.batch:  # the ranks' own checks might not all fail
                self._fail(
                    f"{name} must have the batch of {self.lead_name}, {list(lead.shape)}, "
                    f"got {list(tensor.shape)}"
                )
        split = [any(t.placements[n] == Shard(0) for t in distributed) for n in range(self.mesh.ndim)]
        self.by_batch: Placements = tuple(Shard(0) if here else Replicate() for here in split)
        self.partial_sums: Placements = tuple(Partial() if here else Replicate() for here in split)
        self.replicated: Placements = (Replicate(),) * self.mesh.ndim

    def own_samples(self, tensor: Tensor) -> Tensor:
        assert isinstance(tensor, DTensor)
        return _placed(tensor, self.by_batch).to_local()

    def whole_weight(self, name: str, weight: Tensor) -> Tensor:
        """All of a weight, for which a rank's gradient is the sum over its own samples."""
        if isinstance(weight, DTensor):
            self._require_mesh(name, weight)
            return _placed(weight, self.replicated).to_local(grad_placements=self.partial_sums)
        if not (weight.requires_grad and torch.is_grad_enabled()):
            return weight
        # A plain gradient cannot say that it is partial, so this one is summed over the ranks.
        replica = self._assembled(weight, self.replicated, weight.shape)
        return replica.to_local(grad_placements=self.partial_sums)

    def result(self, local: Tensor) -> DTensor:
        if not _HAS_SECOND_ORDER and local.requires_grad and not torch.compiler.is_compiling():
            local.register_hook(self._refuse_second_order)
        return self._assembled(local, self.by_batch, self.batch + local.shape[1:])

    def _refuse_second_order(self, grad: Tensor) -> None:
        if torch.is_grad_enabled():
            self._fail(f"create_graph=True with DTensors needs torch 2.12 or later, got {torch.__version__}")

    def _assembled(self, local: Tensor, placements: Placements, shape: torch.Size) -> DTensor:
        """The shape is given, since the ranks' shares of a batch may differ."""
        stride = tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
        whole = DTensor.from_local(local, self.mesh, placements, shape=shape, stride=stride)
        # This moves a gradient that comes placed otherwise. `from_local` would too, but not differentiably.
        return whole.redistribute(placements=placements)

    def _require_dtensor(self, name: str, tensor: Tensor) -> DTensor:
        if not isinstance(tensor, DTensor):  # it could be this rank's samples, or the whole batch
            self._fail(f"{name} must be a DTensor when another argument is, got a plain tensor")
        return tensor

    def _require_mesh(self, name: str, tensor: DTensor) -> None:
        if tensor.device_mesh != self.mesh:
            self._fail(f"{name} must be on {self.mesh} like {self.lead_name}, got {tensor.device_mesh}")

    def _fail(self, message: str) -> NoReturn:
        raise ValueError(f"{self.op}: {message}")


def _placed(tensor: DTensor, placements: Placements) -> DTensor:
    """Even to the same placements, `redistribute` would sum a partial gradient."""
    return tensor if tensor.placements == placements else tensor.redistribute(placements=placements)
