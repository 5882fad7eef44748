"""`export`: a model folder to ONNX."""

import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from ._files import sync
from ._folder import Folder
from ._runtime import require_extra, seeded
from ._task import Trained
from ._trained import load

_TOLERANCE = 1e-4


def export(folder: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Write the model as ONNX with a dynamic batch, to `out` or to `folder/model.onnx`. Returns the path.

    The graph takes encoded ids and gives `score`, as `predict` does. Weights past ONNX's limit of 2 GB go
    into a second file beside it.

    Raises:
        ArithmeticError: if onnxruntime's scores differ from PyTorch's. Nothing is written then.
    """
    require_extra("onnx", "onnxruntime", "onnxscript")
    trained, path = load(folder, device="cpu"), Folder(folder).onnx if out is None else Path(out)
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a plain file: name a file to write")
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=".partial.", dir=path.parent) as work,
        seeded(torch.device("cpu"), 0),
    ):
        staged = Path(work) / path.name
        _write(trained, staged)
        _check(trained, staged)
        sync(staged.parent)
        for file in sorted(staged.parent.iterdir(), key=lambda file: file == staged):  # the graph goes last
            os.replace(file, path.with_name(file.name))
    return path


def _write(trained: Trained, path: Path) -> None:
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
    program.save(path)


def _check(trained: Trained, path: Path) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for rows in (1, 67):
        inputs = trained._example(rows)
        with torch.no_grad():
            expected = trained._serving()(*inputs.values()).numpy()
        (found,) = session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})
        if found.shape != expected.shape or not np.allclose(found, expected, _TOLERANCE, _TOLERANCE):
            raise ArithmeticError(f"onnxruntime's scores differ from PyTorch's at a batch of {rows}")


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
