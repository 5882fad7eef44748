"""`evaluate`: a model's metrics on labelled rows."""

import os
from typing import Any

from .._engine.types import Metrics, Source
from .load import load_for_one_call


def evaluate(
    folder: str | os.PathLike[str],
    data: Source,
    *,
    weight: str | None = None,
    group: str | None = None,
    model: str | type | None = None,
    device: str | None = None,
    **reading: Any,
) -> Metrics:
    """The model's metrics on labelled files or rows in memory. One that is undefined is None.

    A model of several labels gives a dict of them for each label.

    Args:
        weight, group: as in `train`. By default, the columns that it was given.
        model: as in `load`.
        reading: keywords of `fastctr.data.read`, for a file that is laid out unlike the training file.
    """
    return load_for_one_call(folder, model=model, device=device).evaluate(
        data, weight=weight, group=group, **reading
    )
