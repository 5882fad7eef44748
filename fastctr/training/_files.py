"""Files that are whole or absent, and hold no pickle."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor


def sync(path: Path) -> None:
    """Flush a file, or a folder with all that it holds, to the disk."""
    for each in [*path.rglob("*"), path] if path.is_dir() else [path]:
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` in one step if the block succeeds."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a plain file: name a file to write")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial.{path.name}")
    try:
        yield partial
        sync(partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would leave the file to its owner alone
        try:
            save_file({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, partial, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        partial.chmod(mode)


def load_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, which do not map the file, and the metadata."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def save_tree(path: Path, tree: Any) -> None:
    """Nested dicts, lists, tensors and plain values, as one safetensors file with the nesting in JSON."""
    tensors: dict[str, Tensor] = {}

    def packed(node: Any) -> Any:
        if isinstance(node, Tensor):
            tensors[name := str(len(tensors))] = node
            return {"tensor": name}
        if isinstance(node, dict):  # as pairs, since an optimiser's keys are integers
            return {"dict": [[key, packed(value)] for key, value in node.items()]}
        return [packed(value) for value in node] if isinstance(node, list | tuple) else node

    save_tensors(path, tensors, {"tree": json.dumps(packed(tree))})


def load_tree(path: Path) -> Any:
    tensors, metadata = load_tensors(path)

    def unpacked(node: Any) -> Any:
        if isinstance(node, dict):
            return tensors[node["tensor"]] if "tensor" in node else {k: unpacked(v) for k, v in node["dict"]}
        return [unpacked(value) for value in node] if isinstance(node, list) else node

    return unpacked(json.loads(metadata["tree"]))
