"""`export`: a model folder to ONNX."""

import logging
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from ..._atomic import check_writable, copy_permissions, remove, replacing
from .._engine.runtime import seeded
from .._engine.trained import Trained
from .._extra import require_extra
from .load import load_for_one_call

_TOLERANCE = 1e-4
_SMALLEST = 1e-30  # a probability below it is as good as 0
_BATCHES = (1, 67)


def export(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    model: str | type | None = None,
) -> Path:
    """Write the model as ONNX with a dynamic batch, to `out` or to `folder/model.onnx`. Returns the path.

    The graph takes encoded ids and gives `score`, as `predict` does. Weights past ONNX's limit of 2 GB go
    into a second file beside it, whose name adds ".data". `model` is as in `load`.

    Raises:
        ArithmeticError: if onnxruntime's scores differ from PyTorch's. Nothing is written then.
    """
    require_extra("onnx", "onnxruntime", "onnxscript")
    from .._store.folder import Folder

    trained = load_for_one_call(folder, model=model, device="cpu")
    path = Folder(folder).onnx if out is None else Path(out)
    check_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = Path(tempfile.mkdtemp(prefix=".partial.", dir=path.parent)) / path.name
    try:
        with seeded(torch.device("cpu"), 0):
            _write(trained, staged)
            _check(trained, staged)
        _install(staged, path)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"torch cannot export {type(trained.model).__name__} to ONNX: {cause}") from error
    finally:
        remove(staged.parent)
    return path


def _install(staged: Path, path: Path) -> None:
    """Copy the graph and its data to `path`, with the permissions of the files that they replace."""
    from .._store.folder import onnx_data

    staged_data, data = onnx_data(staged), onnx_data(path)
    has_data = staged_data.exists()
    with replacing(path) as graph:
        shutil.copyfile(staged, graph)
        if has_data:
            with replacing(data) as weights:
                copy_permissions(path if path.exists() else graph, weights)
                shutil.copyfile(staged_data, weights)
    if not has_data and data.is_file():
        remove(data)


def _write(trained: Trained, path: Path) -> None:
    from onnxscript import ir

    inputs, batch = trained._example(3), torch.export.Dim("batch")
    with _hushed(), torch.no_grad():
        program = torch.onnx.export(
            trained._serving().eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["score"],
            dynamic_shapes=tuple({0: batch} for _ in inputs),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    # The exporter notes on each node where it came from, with the paths of the source files.
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    program.save(path)


def _check(trained: Trained, path: Path) -> None:
    serving, batches = trained._serving(), [trained._example(rows) for rows in _BATCHES]
    with torch.no_grad():
        references = [serving(*inputs.values()).double().numpy() for inputs in batches]
    largest = np.abs(np.concatenate(references)).max(0)  # for each label
    for expected, found in zip(references, _onnxruntime_scores(path, batches), strict=True):
        if getattr(serving, "gives_probabilities", False):
            # A small probability's relative error is its logit's absolute one, which grows with the logit.
            floored = np.maximum(expected, _SMALLEST)
            scale = floored * np.maximum(1, -np.log(floored))
        else:
            scale = largest  # a score near 0 is a difference of larger terms, and has their error
        if found.shape != expected.shape or not np.all(np.abs(found - expected) <= _TOLERANCE * scale):
            raise ArithmeticError(f"onnxruntime's scores differ from PyTorch's at a batch of {len(expected)}")


def _onnxruntime_scores(path: Path, batches: list[dict[str, torch.Tensor]]) -> list[np.ndarray]:
    """The session, which maps the graph's data, ends with the call."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return [session.run(None, {name: inputs[name].numpy() for name in names})[0] for inputs in batches]


@contextmanager
def _hushed() -> Iterator[None]:
    """The exporter warns about its own internals and about packages that no model here uses."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
