"""Files that are whole or absent, and hold no pickle."""

import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ._damage import CHANGED, blaming, damaged


def sync(path: Path) -> None:
    """Flush a file, or a folder with all that it holds, to the disk."""
    for each in [*path.rglob("*"), path] if path.is_dir() else [path]:
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    """Delete a file or a folder, as far as that can be done. It never fails."""
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def unused_name(path: Path) -> Path:
    """A path beside `path` that no leftover of another run has."""
    return path.with_name(f"{path.name}.{secrets.token_hex(4)}")


def check_writable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a plain file: name a file to write")


def copy_permissions(source: Path, target: Path) -> None:
    """The mode, and as far as this user may give them, the group and the owner."""
    status = source.stat()
    with suppress(OSError):
        os.chown(target, -1, status.st_gid)
        os.chown(target, status.st_uid, -1)
    with suppress(PermissionError):  # on a file system that has no modes
        shutil.copymode(source, target)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` in one step if the block succeeds.

    It takes the permissions of the file that it replaces, and is private until then.
    """
    check_writable(path)
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial.{path.name}")
    remove(partial)
    if partial.exists():
        partial = unused_name(partial)
    try:
        partial.touch(0o600 if path.exists() else 0o666)
        yield partial
        sync(partial)
        if path.exists():
            copy_permissions(path, partial)
        os.replace(partial, path)
    finally:
        remove(partial)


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
            save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, partial, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        partial.chmod(mode)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, which do not map the file, and the metadata."""
    with _opened(path) as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118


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
