"""In a dict, a flat list under a column of lists may be one cell for all rows, and not a cell for each."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from .._cells import JOINT
from .._table import folded
from .typed import is_column, python_text


def with_single_lists(
    source: Mapping[Any, Any], like: Mapping[str, Any]
) -> tuple[Mapping[Any, Any], list[str]]:
    """The dict with each such list as one value, and a warning for each that could be either."""
    forms = {folded(name): form for name, form in like.get("lists", {}).items()}
    forms |= {
        folded(old): forms[folded(new)]
        for old, new in like.get("renamed", {}).items()
        if folded(new) in forms
    }
    if not forms:
        return source, []
    single, flat, lengths, has_scalars = {}, {}, set(), False
    for key, cells in source.items():
        form = forms.get(folded(str(key).strip()))
        if not is_column(cells):
            has_scalars = True
        elif not form or not isinstance(cells, list | tuple | np.ndarray):
            lengths.add(len(cells))
        elif len(cells) == 1 and is_column(cells[0]):
            single[key] = cells[0]
        elif not all(_is_item(cell, form["separator"]) for cell in cells):
            lengths.add(len(cells))
        elif not form.get("length"):
            flat[key] = cells
        elif len(cells) == form["length"] > 1 and any(isinstance(x, Real) and x == x for x in cells):
            single[key] = cells  # as a row's cell, one number would be too short
        else:
            lengths.add(len(cells))
    if lengths or has_scalars or single:
        single |= {key: cells for key, cells in flat.items() if len(cells) not in lengths}
    doubts = [
        f"the dict: {key!r} holds lists, and has as many values as there are rows, so each row takes one. "
        "To give all rows the whole list, write [[a, b]], and to give each its own, [[a], [b]]"
        for key, cells in flat.items()
        if len(cells) > 1 and len(cells) in lengths
    ]
    texts = {key: python_text([cells])[0].as_py() for key, cells in single.items()}
    return {**source, **texts}, doubts


def _is_item(cell: Any, separator: str) -> bool:
    """Or else it is a list, or the text of one."""
    if isinstance(cell, str):
        return separator not in cell and JOINT not in cell and not cell.startswith(("[", "(", "{"))
    return not is_column(cell)
