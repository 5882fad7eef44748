"""Using a model folder: `load`, `evaluate` and `predict`."""

import os
from typing import Any

import numpy as np
import torch

from ._config import read_config
from ._damage import blaming, damaged
from ._files import load_tensors
from ._folder import MANIFEST, WEIGHTS, Folder
from ._output import table_writer
from ._runtime import pick_device, require_extra, seeded
from ._task import Metrics, Source, Trained, model_class, task_class


def load(folder: str | os.PathLike[str], *, device: str | None = None) -> Trained:
    """The model that `train` left in `folder`, on `device`: by default the GPU if there is one.

    Raises:
        ValueError: if a file of the model is damaged, or was edited. The message names it.
    """
    require_extra("pyarrow", "safetensors")
    root, manifest = Folder(folder).open()
    where = pick_device(device)
    with blaming(root / MANIFEST):
        kind, config = model_class(manifest["model"]), read_config(manifest["config"])
    with blaming(root), seeded(torch.device("cpu"), 0):  # the caller's random stream stays as it was
        trained = task_class(kind).restore(kind, config, root)
    try:
        trained.model.load_state_dict(load_tensors(root / WEIGHTS)[0])
    except RuntimeError as error:
        raise damaged(root / WEIGHTS, f"it does not belong to this model: {error}") from None
    trained.model.to(where).eval()
    return trained


def evaluate(
    folder: str | os.PathLike[str], data: Source, *, device: str | None = None, **reading: Any
) -> Metrics:
    """The model's metrics on a labelled file or DataFrame. One that is undefined is None.

    `reading` holds keywords of `fastctr.data.read`, for a file that is laid out unlike the training file.
    """
    require_extra("sklearn")
    return load(folder, device=device).evaluate(data, **reading)


def predict(
    folder: str | os.PathLike[str],
    data: Source,
    *,
    out: str | os.PathLike[str] | None = None,
    device: str | None = None,
    **reading: Any,
) -> np.ndarray:
    """A score for each row of a file or DataFrame, in order: from a CTR model, the probability of a click.

    `out` names a file to write, with the one column `score`, as CSV, TSV or Parquet according to its name.
    `reading` is as in `evaluate`.
    """
    if out is None:
        return load(folder, device=device).predict(data, **reading)
    with table_writer(out, data) as write:
        scores = predict(folder, data, device=device, **reading)
        write({"score": scores})
    return scores
