"""The names of what the public functions take and give."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None
Metrics = dict[str, Any]  # numbers, or None where one is undefined. Several labels each have such a dict.
Names = str | int | Iterable[str | int]
Say = Callable[[str], None]
Source = Any  # what `fastctr.data.read` takes


class Recommendation(NamedTuple):
    """A user's items, best first. The scores are NaN where the items are merely the most popular."""

    user: str
    items: list[str]
    scores: list[float]
