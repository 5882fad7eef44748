"""`load`: a model folder, ready to score."""

import os

import torch

from .._engine.runtime import pick_device, seeded
from .._engine.trained import Trained
from .._extra import require_extra


def load(
    folder: str | os.PathLike[str], *, model: str | type | None = None, device: str | None = None
) -> Trained:
    """The model that `train` left in `folder`, on `device`: by default the GPU if there is one.

    `model` is the class, if it was one of your own. A run may replace the folder's model meanwhile.

    Raises:
        ValueError: if a file of the model is damaged, or was edited. The message names it.
    """
    trained = load_for_one_call(folder, model=model, device=device)
    trained._warm_up()
    return trained


def load_for_one_call(
    folder: str | os.PathLike[str], *, model: str | type | None, device: str | None
) -> Trained:
    """Without the indexes for requests, which a file does not need."""
    require_extra()
    from .._store.folder import Folder

    place, where = Folder(folder), pick_device(device)
    trained = place.undisturbed(lambda: _restore(place.path, model))
    trained.model.to(where).eval()
    return trained


def _restore(folder: str | os.PathLike[str], model: str | type | None) -> Trained:
    from .._classes import is_built_in, saved_class
    from .._engine.config import read_config
    from .._store.damage import blaming
    from .._store.files import load_weights
    from .._store.folder import MANIFEST, WEIGHTS, Folder
    from .._tasks import task_class

    root, manifest = Folder(folder).open()
    kind = saved_class(manifest, model, folder)
    with blaming(root / MANIFEST):
        config = read_config(manifest["config"])
    with seeded(torch.device("cpu"), 0):  # the caller's random stream stays as it was
        trained = task_class(kind).restore(kind, config, root)
    load_weights(trained.model, root / WEIGHTS, own_class=not is_built_in(kind))
    trained.results = manifest["metrics"]
    return trained
