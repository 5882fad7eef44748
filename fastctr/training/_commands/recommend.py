"""`recommend`: each user's best items, from the folder of a matching model."""

import os
from typing import Any

from .._engine.types import Names, Recommendation, Source
from .load import load_for_one_call
from .output import table_writer


def recommend(
    folder: str | os.PathLike[str],
    users: Names | None = None,
    k: int = 10,
    *,
    data: Source | None = None,
    previous: Names | None = None,
    include_seen: bool = False,
    out: str | os.PathLike[str] | None = None,
    model: str | type | None = None,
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
        out: a file to write, with the columns user, rank, item and score, in the format that its name says.
        model: as in `load`.
    """
    if data is not None and users is not None:
        raise ValueError("give the users or a file of them, not both")
    if data is None and reading:
        raise ValueError(f"with no file of users, there is nothing to read with {', '.join(reading)}")

    def find() -> list[Recommendation]:
        trained = load_for_one_call(folder, model=model, device=device)
        asked = users if data is None else trained._users_in(trained._read(data, reading))
        return trained.recommend(asked, k, previous=previous, include_seen=include_seen)

    if out is None:
        return find()
    with table_writer(out, data) as write:
        found = find()
        write(as_columns(found))
    return found


def as_columns(recommendations: list[Recommendation]) -> dict[str, Any]:
    """A row for each item. The columns have their types even if there are no rows."""
    import pyarrow as pa

    return {
        "user": pa.array([each.user for each in recommendations for _ in each.items], pa.string()),
        "rank": pa.array([n + 1 for each in recommendations for n in range(len(each.items))], pa.int64()),
        "item": pa.array([item for each in recommendations for item in each.items], pa.string()),
        "score": pa.array([score for each in recommendations for score in each.scores], pa.float64()),
    }
