"""All that fastctr uses of torch's private interface, so that a new release of torch is checked in one place.

`missing` names what a release lacks. The package does not import without them.
"""

from operator import attrgetter
from typing import Any

import torch
import torch._subclasses
import torch.utils._pytree
from torch import Tensor, nn
from torch.autograd import forward_ad

# Each is a path from `torch`.
PRIVATE = (
    "_C.DispatchKey.AutocastCPU",
    "_C.DispatchKey.AutocastCUDA",
    "_C.DispatchKeySet",
    "_C._AutoDispatchBelowAutograd",
    "_C._ExcludeDispatchKeyGuard",
    "_C._TorchDispatchModeKey.FAKE",
    "_C._TorchDispatchModeKey.PROXY",
    "_C._are_functorch_transforms_active",
    "_C._functorch.is_legacy_batchedtensor",
    "_C._functorch.unwrap_if_dead",
    "_C._get_dispatch_mode",
    "_C._is_any_autocast_enabled",
    "_C._len_torch_dispatch_stack",
    "_ops._get_dispatch_mode_pre_dispatch",
    "_subclasses.FakeTensor",
    "autograd.forward_ad._current_level",
    "utils._pytree.tree_leaves",
    "utils._pytree.tree_map_only",
    "Tensor._indices",
    "Tensor._nnz",
    "Tensor._values",
    "nn.Module._apply",  # which `WithIndices` overrides
    "ops.aten.alias.default._schema",
)
# And these are attributes of a module.
OF_MODULES = (
    "_backward_hooks",
    "_backward_pre_hooks",
    "_buffers",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_non_persistent_buffers_set",
)


def missing() -> list[str]:
    def lacks(owner: object, path: str) -> bool:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            return True
        return False

    found = [f"torch.{path}" for path in PRIVATE if lacks(torch, path)]
    return found + [f"torch.nn.Module().{name}" for name in OF_MODULES if lacks(nn.Module(), name)]


if _missing := missing():
    raise ImportError(
        f"fastctr does not work with torch {torch.__version__}, which lacks {', '.join(_missing)}. "
        "Install a torch that docs/install.md lists, or a later fastctr."
    )

below_autograd = torch._C._AutoDispatchBelowAutograd
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
in_functorch_transform = torch._C._are_functorch_transforms_active
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_batched = torch._C._functorch.is_legacy_batchedtensor  # as under autograd.grad(is_grads_batched=True)
unwrap_if_dead = torch._C._functorch.unwrap_if_dead  # a tensor that outlived its torch.func transform
tree_leaves, tree_map_only = torch.utils._pytree.tree_leaves, torch.utils._pytree.tree_map_only

_AUTOCAST_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(
    torch._C.DispatchKey.AutocastCUDA
)


def below_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_fake_or_traced(tensor: Tensor) -> bool:
    """Whether a call on the tensor has no data, or goes into a trace of `make_fx`."""
    modes = torch._C._TorchDispatchModeKey
    return (
        isinstance(tensor, torch._subclasses.FakeTensor)
        or torch._C._get_dispatch_mode(modes.FAKE) is not None
        or torch._C._get_dispatch_mode(modes.PROXY) is not None
        or torch._ops._get_dispatch_mode_pre_dispatch(modes.PROXY) is not None
    )


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def entry_count(sparse: Tensor) -> int:
    return sparse._nnz()


def entries(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """The first index and the values of each entry. The public methods would need it to be coalesced."""
    return sparse._indices()[0], sparse._values()


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def swap_in_copies_of_buffers(module: nn.Module) -> None:
    """In a new dict, so that putting back the module's attributes puts back the buffers too."""
    vars(module)["_buffers"] = tree_map_only(Tensor, Tensor.clone, module._buffers)


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set
