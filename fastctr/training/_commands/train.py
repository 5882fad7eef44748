"""`train`: from files to a model folder."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._engine.runtime import in_company
from .._engine.types import ConfigSource, Source
from .._extra import require_extra


class Results(dict[str, Any]):
    """What `metrics.json` holds. It also stands for the model's folder, as in `load(results)`.

    Attributes:
        folder: its path.
    """

    folder: Path

    def __fspath__(self) -> str:
        return str(self.folder)


def train(
    data: Source,
    *,
    model: str | type,
    out: str | os.PathLike[str] | None = None,
    label: str | Sequence[str] | None = None,
    valid: Source | None = None,
    test: Source | None = None,
    weight: str | None = None,
    group: str | None = None,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    init: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    epochs: int | None = None,
    device: str | None = None,
    config: ConfigSource = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> Results:
    """Train a model, keep its best epoch in the folder `out`, and return what `out/metrics.json` holds.

    The same call resumes a run that was cut short. Under torchrun, every rank makes it.

    Args:
        data, valid, test: what `fastctr.data.read` takes. A missing `valid` or `test` is split from `data`.
        model: the name of a class in `fastctr.models`, in any letter case, or a class of your own that is
            built as `model(fields, **options)` and called like a CTR model.
        out: without it, the folder is a temporary one that lasts until Python exits.
        label: the column that a CTR model predicts, or a list for a model of several, such as MMoE.
        weight: a column of sample weights, for the loss and the metrics. It is never a feature.
        group: a column, such as the user. It adds the metric `gauc`.
        user, item: the columns that a matching model reads.
        time: a column of dates or numbers. The latest rows are held out.
        init: the folder of an earlier CTR model to go on from. It may be `out`.
        seed, epochs, device: as in the config's [training].
        config: a TOML file, or a dict of the same tables. The arguments above take precedence.
        overwrite: replace another model in `out`, or a damaged one, once the new one is complete.
        quiet: print nothing.

    Raises:
        ValueError: for bad data or settings, or a folder that holds another model or a damaged file.
        FloatingPointError: if the loss or a score is not finite.
    """
    require_extra("matplotlib", "tqdm")
    from .run import make_job, run_job

    columns = {"label": label, "weight": weight, "group": group, "user": user, "item": item, "time": time}
    training = {"seed": seed, "epochs": epochs, "device": device}
    job = make_job(model, (data, valid, test), init, config, {"data": columns, "training": training})
    folder = _temporary_folder() if out is None else Path(out)
    results = Results(run_job(job, folder, overwrite, quiet))
    results.folder = folder.absolute()
    return results


def _temporary_folder() -> Path:
    if in_company():
        raise ValueError("with several processes, name a folder that they all see as out")
    parent, owner = tempfile.mkdtemp(prefix="fastctr-"), os.getpid()

    def delete() -> None:
        if os.getpid() == owner:  # and not a fork of it
            shutil.rmtree(parent, ignore_errors=True)

    atexit.register(delete)
    return Path(parent, "run")
