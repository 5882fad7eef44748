"""The kind of a column that the user did not name."""

import logging
import re

import numpy as np
import pyarrow.compute as pc

from ._arrow import matching
from ._cells import CURRENCY, NUMBER, numbers
from ._kinds import INFERRED, Vector
from ._kinds.base import Column
from ._kinds.integer import FEW

_TYPED = {"token": "categorical", "token_seq": "multi", "float": "numeric"}  # RecBole's headers
_INDEX = re.compile(r"index|level_\d|Unnamed: 0(\.\d)?|__index_level_\d__|(?i:row_?(id|no|num|number))")
_ROW_ID = re.compile(r"(?i:(.*[\W_])?(id|idx|row|no|nr|key))|.*[a-z]I[dD]")
_GROUPED = r"\d[\d.]*,\d[\d,.]*|\d{1,3}(?:[\p{Zs}']\d{3})+(?:[.,]\d+)?"  # 1,5 or 1,234.5 or 1 234
_UNITS = "ms|s|sec|min|h|mm|cm|m|km|mg|g|kg|lb|px|[kKM]|[kKMGT]i?B"
_MEASURED = rf"{NUMBER}(?:\pZ\pL{{1,7}}|{_UNITS})|(?:[A-Z]{{3}}\pZ|[A-Z]{{1,2}}\$)\d+\.\d\d"
_log = logging.getLogger("fastctr.data")


def infer(column: Column) -> list[str]:
    """None for a column to ignore, and two for lists that may hold ids or numbers."""
    if ":" in column.name and (declared := _TYPED.get(column.name.rpartition(":")[2])):
        return [declared]
    if not len(column.sample):
        return [] if len(column.texts) == 1 else ["categorical"]
    for separator in (" ", ",", ";"):  # two fractions in a row are neither thousands nor a decimal comma
        if (
            matching(column.sample, rf"(?:.*{separator} *)?(?:-?\d*\.\d+{separator} *){{2}}{NUMBER}.*").mean()
            > 0.5
        ):
            column.separator = separator
    kind = next((kind.kind for kind in INFERRED if kind.recognises(column)), "categorical")
    if kind == "multi" and Vector.fits_beside_ids(column):
        return ["multi", "vector"]
    if kind in ("real", "integer", "categorical"):
        _refuse_ambiguous_numbers(column)
    return [] if _numbers_the_rows(column, kind) else [kind]


def _numbers_the_rows(column: Column, kind: str) -> bool:
    """Such a column would give away the label of a file that was sorted by it."""
    table, named, numeric = column.table, bool(_ROW_ID.fullmatch(column.name)), len(column.sample_numbers) > 0
    if kind not in ("integer", "categorical") and not (kind == "timestamp" and named and numeric):
        return False
    rows, distinct = int(column.counts[~column.absent].sum()), int((~column.absent).sum())
    unnamed = column.name == "c0" and table.layout.get("header") and "c1" not in table.columns
    if numeric and (unnamed or _INDEX.fullmatch(column.name)):
        return distinct > rows / 4  # after a concat, each number comes a few times
    if distinct < 0.9 * rows or distinct <= FEW:
        return False
    if not numeric or kind == "categorical":
        return distinct == column.counts.sum()
    if named and distinct > 0.99 * rows:
        return True
    # In a quantity, values at the smallest distance are only about twice as many as values that are equal.
    gaps = np.diff(np.sort(column.numbers[~np.isnan(column.numbers)]))
    if np.count_nonzero(gaps == gaps.min()) < FEW + 10 * (rows - distinct):
        return False
    if not named and _is_rank(column, gaps):
        return False
    _log.warning(
        f"the column {column.name!r} seems to number the rows, and is ignored: give it a kind to use it"
    )
    return True


def _is_rank(column: Column, gaps: np.ndarray) -> bool:
    """Whether numbers that hardly repeat fill their range, and do not follow the order of the rows."""
    # A split leaves gaps, so all the source's rows count. So may files that were split before.
    if gaps.sum() > 2 * gaps.min() * column.table._store.starts[-1]:
        return False
    x, _, places = next(column.table._rows()).numbers(column.name, column.missing)
    steps = np.diff(x[places][~np.isnan(x[places])])
    return abs(np.sign(steps).sum()) < 0.5 * len(steps)


def _refuse_ambiguous_numbers(column: Column) -> None:
    texts, where = column.sample, f"{column.table._source}: column {column.name!r} holds"
    otherwise = "or else give the column a kind, such as categorical"
    plain = ~np.isnan(numbers(texts))
    grouped = matching(texts, rf"[-+]?(?:{CURRENCY} ?)?(?:{_GROUPED})(?:\pZ?(?:{CURRENCY}|%))?")
    if grouped.any() and (grouped | plain).mean() >= 0.9:
        raise ValueError(
            f'{where} {texts[int(grouped.argmax())].as_py()!r}. For a decimal comma, set decimal to ","; '
            f"remove thousands separators; {otherwise}"
        )
    if plain.mean() >= 0.9:
        marks = pc.extract_regex(texts.filter(plain), f"(?P<mark>{CURRENCY}|%)").drop_null().field("mark")
        if len(marks := marks.unique().to_pylist()) > 1:
            raise ValueError(
                f"{where} numbers in {' and '.join(marks)}: convert them to one unit, {otherwise}"
            )
    measured = matching(texts, _MEASURED)
    if len(texts) > FEW and measured.mean() > 0.5 and (measured | plain).all():
        raise ValueError(f"{where} {texts[int(measured.argmax())].as_py()!r}: remove the unit, {otherwise}")
    if len(column.texts) > max(FEW, column.counts.sum() / 2):  # as ids, these would teach nothing
        for pattern, advice in (
            (
                r"(?:.{0,20}[ T])?\d\d?:\d\d(?::\d\d)?(?:[ .,+-].{0,15})?",
                "write times as 2024-12-31 23:59:59+01:00, and durations as 00:03:45",
            ),
            (r"\[[-\d\s.e+]+\.\.\.[-\d\s.e+]+\]", "NumPy shortened these vectors, so save them as Parquet"),
        ):
            if (found := matching(texts, pattern)).mean() > 0.9 and not plain.all():
                raise ValueError(
                    f"{where} {texts[int(found.argmax())].as_py()[:60]!r}: {advice}, {otherwise}"
                )
