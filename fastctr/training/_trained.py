"""Using a model folder: `load`, `evaluate` and `predict`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ._config import read_config
from ._files import load_tensors, replacing
from ._folder import WEIGHTS, Folder
from ._runtime import pick_device, require_extra, seeded
from ._task import Metrics, Source, Trained, model_class, task_class


def load(folder: str | os.PathLike[str], *, device: str | None = None) -> Trained:
    """The model that `train` left in `folder`, on `device`: by default the GPU if there is one."""
    require_extra("duckdb", "safetensors")
    root, manifest = Folder(folder).open()
    kind, where = model_class(manifest["model"]), pick_device(device)
    with seeded(torch.device("cpu"), 0):  # the caller's random stream stays as it was
        trained = task_class(kind).restore(kind, read_config(manifest["config"]), root)
    try:
        trained.model.load_state_dict(load_tensors(root / WEIGHTS)[0])
    except RuntimeError as error:
        raise ValueError(f"{root / WEIGHTS} does not belong to this model: {error}") from None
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

    `out` names a CSV file to write, with the one column `score`. `reading` is as in `evaluate`.
    """
    if out is None:
        return load(folder, device=device).predict(data, **reading)
    if isinstance(data, str | os.PathLike) and Path(data).resolve() == Path(out).resolve():
        raise ValueError(f"{out} is the data: name another file for the scores")
    with replacing(Path(out)) as partial:
        scores = predict(folder, data, device=device, **reading)
        np.savetxt(partial, scores, fmt="%.9g", header="score", comments="")
    return scores
