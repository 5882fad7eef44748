"""`recommend`: each user's best items, from the folder of a matching model."""

import csv
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ._files import replacing
from ._task import Source
from ._trained import load

Names = str | int | Iterable[str | int]


class Recommendation(NamedTuple):
    """A user's items, best first. The scores are NaN where the items are merely the most popular."""

    user: str
    items: list[str]
    scores: list[float]


def recommend(
    folder: str | os.PathLike[str],
    users: Names | None = None,
    k: int = 10,
    *,
    data: Source | None = None,
    previous: Names | None = None,
    include_seen: bool = False,
    out: str | os.PathLike[str] | None = None,
    device: str | None = None,
    **reading: Any,
) -> list[Recommendation]:
    """The best `k` items for each user, or fewer if no more are left.

    A user that training never saw gets the most popular items, with a warning.

    Args:
        users: as the training data spelt them. By default, all.
        data: or a file or DataFrame, for the distinct users in its column. `reading` is as in `evaluate`.
        previous: for TransRec, the item that each user chose last. By default, the last that `train` read.
        include_seen: also list the items that the user has chosen, in any split.
        out: a CSV file to write, with the columns user, rank, item and score.
    """
    if data is not None and users is not None:
        raise ValueError("give the users or a file of them, not both")
    if (
        out is not None
        and isinstance(data, str | os.PathLike)
        and Path(data).resolve() == Path(out).resolve()
    ):
        raise ValueError(f"{out} is the data: name another file for the recommendations")
    trained = load(folder, device=device)
    from ._matching_trained import Recommender  # it needs the train extra, which `load` has asked for

    if not isinstance(trained, Recommender):
        raise ValueError(
            f"{folder} holds {type(trained.model).__name__}, a CTR model: predict scores rows with it, and "
            "recommend needs a matching model"
        )
    if data is not None:
        users = list(dict.fromkeys(trained._rows(data, reading).column("user")))
    elif reading:
        raise ValueError(f"with no file of users, there is nothing to read with {', '.join(reading)}")
    found = trained.recommend(users, k, previous=previous, include_seen=include_seen)
    if out is not None:
        with replacing(Path(out)) as partial, open(partial, "w", encoding="utf-8", newline="") as file:
            write_csv(found, file)
    return found


def write_csv(recommendations: Iterable[Recommendation], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(["user", "rank", "item", "score"])
    for user, items, scores in recommendations:
        for rank, (item, score) in enumerate(zip(items, scores, strict=True), 1):
            writer.writerow([user, rank, item, f"{score:.9g}"])
