"""JSON, tensors and checkpoints, in files that hold no pickle."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..._atomic import replacing
from .damage import CHANGED, blaming, damaged


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    with blaming(path):
        return json.loads(path.read_bytes())


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with replacing(path) as partial:
        mode = partial.stat().st_mode  # safetensors would leave the file to its owner alone
        try:
            save_file(_unshared(tensors), partial, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        partial.chmod(mode)


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """On the CPU. safetensors refuses tensors that share memory, as tied weights do."""
    found, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        found[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return found


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, which do not map the file, and the metadata."""
    with _opened(path) as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118


def load_weights(model: nn.Module, path: Path, own_class: bool) -> None:
    try:
        model.load_state_dict(load_tensors(path)[0])
    except RuntimeError as error:
        if own_class:
            raise ValueError(f"{type(model).__name__} has changed since it was trained: {error}") from None
        raise damaged(path, f"it does not belong to this model: {error}") from None


def tensor_names(path: Path) -> list[str]:
    """Reads only the header, which must agree with the file's size."""
    with _opened(path) as file:
        return file.keys()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with blaming(path), safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise damaged(path, error) from None


def save_tree(path: Path, tree: Any) -> None:
    """Nested dicts, lists, tensors and plain values, as a safetensors file with a checksum."""
    tensors: dict[str, Tensor] = {}

    def packed(node: Any) -> Any:
        if isinstance(node, Tensor):
            tensors[name := str(len(tensors))] = node.detach().cpu().contiguous()
            return {"tensor": name}
        if isinstance(node, dict):  # as pairs, since an optimiser's keys are integers
            return {"dict": [[key, packed(value)] for key, value in node.items()]}
        return [packed(value) for value in node] if isinstance(node, list | tuple) else node

    nesting = json.dumps(packed(tree))
    save_tensors(path, tensors, {"tree": nesting, "checksum": _tree_checksum(nesting, tensors)})


def load_tree(path: Path) -> Any:
    tensors, metadata = load_tensors(path)
    if not metadata or metadata.get("checksum") != _tree_checksum(metadata.get("tree", ""), tensors):
        raise damaged(path, CHANGED)

    def unpacked(node: Any) -> Any:
        if isinstance(node, dict):
            return tensors[node["tensor"]] if "tensor" in node else {k: unpacked(v) for k, v in node["dict"]}
        return [unpacked(value) for value in node] if isinstance(node, list) else node

    return unpacked(json.loads(metadata["tree"]))


def _tree_checksum(nesting: str, tensors: dict[str, Tensor]) -> str:
    checksum = zlib.crc32(nesting.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        flat = tensor.as_strided([tensor.numel()], [1])  # the tensors are contiguous
        checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return str(checksum)
