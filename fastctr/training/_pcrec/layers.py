"""How PCRec reads a module: which tensors it has, and which layer each belongs to."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..._torch import is_saved_buffer

Tensors = dict[str, Tensor]


def tensors_of(module: nn.Module) -> Tensors:
    """The parameters and persistent buffers, in `state_dict` order. A tied one is there under each name."""
    found: Tensors = {}
    for prefix, owner in module.named_modules(remove_duplicate=False):
        found.update(owner.named_parameters(prefix, recurse=False, remove_duplicate=False))
        for name, buffer in owner.named_buffers(prefix, recurse=False, remove_duplicate=False):
            if is_saved_buffer(owner, name.rpartition(".")[2]):
                found[name] = buffer
    return found


def first_names(tensors: Tensors) -> dict[str, str]:
    """For each name, the first one that its tensor goes by."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}


def require_alike(a: Tensors, b: Tensors) -> None:
    """Raises unless the two have the same names, shapes, dtypes and ties."""
    for peer, own, other in (("a", a, b), ("b", b, a)):
        for name, tensor in own.items():
            if name not in other:
                raise ValueError(f"cooperate: only peer {peer} has {name}")
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise ValueError(f"cooperate: {name} of peer {peer} has no values yet")
    for name, x in a.items():
        if (x.shape, x.dtype) != ((y := b[name]).shape, y.dtype):
            raise ValueError(
                f"cooperate: {name} is {list(x.shape)} {x.dtype} in peer a, "
                f"but {list(y.shape)} {y.dtype} in peer b"
            )
    ties_a, ties_b = first_names(a), first_names({name: b[name] for name in a})
    for name in a:
        if ties_a[name] != ties_b[name]:
            peer, tied = ("a", ties_a[name]) if ties_a[name] != name else ("b", ties_b[name])
            raise ValueError(f"cooperate: {name} is tied to {tied} in peer {peer} only")


def within(name: str, scope: str) -> bool:
    """Whether `scope` is this tensor, or a module that holds it. The root module is ""."""
    return not scope or f"{name}.".startswith(f"{scope}.")


def weights_of(module: nn.Module, tensors: Tensors) -> list[str]:
    """The parameters with two or more axes, other than biases and those of normalisation layers."""
    norms = {
        name
        for name, owner in module.named_modules(remove_duplicate=False)
        if isinstance(owner, nn.LayerNorm | nn.RMSNorm)
        or (isinstance(owner, torch.jit.ScriptModule) and owner.original_name in ("LayerNorm", "RMSNorm"))
    }

    def is_weight(name: str, tensor: Tensor) -> bool:
        owner, _, leaf = name.rpartition(".")
        return (
            isinstance(tensor, nn.Parameter)
            and tensor.is_floating_point()
            and tensor.dim() >= 2
            and tensor.numel() > 0
            and "bias" not in leaf
            and owner not in norms
        )

    return [name for name, tensor in tensors.items() if is_weight(name, tensor)]


def leaders(names: Sequence[str], weights: Sequence[str]) -> dict[str, str]:
    """For each name, the weight whose coefficient it takes. With no weights, each stands for itself."""
    position, known = {name: n for n, name in enumerate(names)}, set(weights)

    def leader(name: str) -> str:
        if name in known or not known:
            return name
        # bias_hh_l0 -> weight_hh_l0, in_proj_bias -> in_proj_weight, biases.2 -> weights.2
        head, word, tail = name.rpartition("biases" if "biases" in name else "bias")
        if word and (twin := head + ("weights" if word == "biases" else "weight") + tail) in known:
            return twin
        near = [weight for weight in weights if within(weight, name.rpartition(".")[0])] or weights
        earlier = [weight for weight in near if position[weight] < position[name]]
        return earlier[-1] if earlier else near[0]

    return {name: leader(name) for name in names}
