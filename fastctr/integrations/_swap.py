"""What a peer's file declares: the methods that we replace, and the layers that we know and leave."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._torch import has_hooks
from ._tiny import Rule

Function = TypeVar("Function", bound=Callable[..., Any])

MATRIX_CROSS = "it is matrix products, which have no fused op"
PAIR_VECTORS = "it gives a field-aware vector for each pair, and our op gives only their sums"
CROSS_STEP = "it is one step of a cross network, and the fused op is the whole stack"


def _no_obstacle(module: Any) -> None:
    return None


@dataclass(frozen=True, eq=False)
class Swap:
    """A replacement for one method of a peer's class.

    Attributes:
        peer: the library, and the version that the replacement was written for
        path: the class, with its module unless that has no fixed name
        digest: the fingerprint of the method, followed by those of `relies_on`
        replacement: has the method's signature. Where it returns `NotImplemented`, the peer's method runs.
        relies_on: the other code whose work the replacement takes over or assumes: methods of the same class
            by name, and those of other classes by their full path
        obstacle: why a module cannot be swapped as it is now, if it cannot. It is asked again at each call,
            since hooks and children can change, so it must be quick, and `torch.compile` must trace it.
        usual_pairs: whether the masks or indices of pairs, which the replacement ignores, are unchanged.
            This reads tensors, so it is asked only once.
        covers: a child that the replacement bypasses, and that is neither swapped nor reported as left
        members: further attributes of the swapped class
        tiny: the inputs on which the peer's method is no slower, and so still runs
    """

    peer: str
    path: str
    digest: str
    replacement: Callable[..., Any]
    method: str = "forward"
    relies_on: tuple[str, ...] = ()
    obstacle: Callable[[Any], str | None] = _no_obstacle
    usual_pairs: Callable[[Any], bool] | None = None
    covers: str | None = None
    members: Mapping[str, Any] = field(default_factory=dict)
    tiny: Rule | None = None


class Peer:
    def __init__(self, name: str, left: dict[str, str]) -> None:
        """`left` has the interaction layers that no op computes, each with the reason."""
        self.name, self.left = name, left
        self.swaps: dict[str, Swap] = {}

    def swap(self, path: str, digest: str, **options: Any) -> Callable[[Function], Function]:
        def declare(replacement: Function) -> Function:
            self.swaps[path] = Swap(self.name, path, digest, replacement, **options)
            return replacement

        return declare


def path_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def altered(children: Iterable[Any], kind: type | str) -> str | None:
    """Why these children cannot be bypassed, if calling one would do more than a plain `kind` does.

    A parametrization changes a module's class. Pruning and the older weight norm are hooks.
    """
    for child in children:
        found = type(child)
        if (path_of(found) != kind) if isinstance(kind, str) else (found is not kind):
            return f"it would bypass a {found.__name__}, which is not the plain layer that belongs there"
        if has_hooks(child) or "forward" in child.__dict__:
            return f"it would bypass a {found.__name__} that has hooks or a forward of its own"
    return None


def altered_unbiased(linears: Iterable[Any]) -> str | None:
    for linear in linears:
        if reason := altered((linear,), nn.Linear):
            return reason
        if linear.bias is not None:
            return "it would bypass a Linear that has gained a bias"
    return None


def altered_biased(linear: Any) -> str | None:
    return altered((linear,), nn.Linear) or (
        "it would bypass a Linear that has lost its bias" if linear.bias is None else None
    )


def altered_convolutions(convolutions: Iterable[Any]) -> str | None:
    for conv in convolutions:
        if reason := altered((conv,), nn.Conv1d):
            return reason
        form = (conv.kernel_size, conv.stride, conv.padding, conv.groups)
        if form != ((1,), (1,), (0,), 1) or conv.bias is None:
            return "it would bypass a Conv1d that is not pointwise with a bias"
    return None


def lists_all_pairs(indices: Tensor, fields: int) -> bool:
    return indices.is_meta or torch.equal(
        indices, torch.triu_indices(fields, fields, 1, device=indices.device)
    )


def is_upper_triangle(mask: Tensor, diagonal: int) -> bool:
    return mask.is_meta or torch.equal(mask, torch.ones_like(mask).triu(diagonal))


def has_rank(x: Any, rank: int) -> bool:
    """Peers broadcast over further axes, and take integers and `torch.fx` proxies. Those stay with them."""
    return isinstance(x, Tensor) and x.dim() == rank and x.is_floating_point()


def has_fields(x: Any, count: int) -> bool:
    return has_rank(x, 3) and x.shape[1] == count
