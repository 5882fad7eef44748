"""The kind of a column that the user did not name."""

import re

import numpy as np
import pyarrow.compute as pc

from ._arrow import matching
from ._cells import CURRENCY, NUMBER, numbers
from ._kinds import INFERRED
from ._kinds.base import Column
from ._kinds.integer import FEW

_TYPED = {"token": "categorical", "token_seq": "multi", "float": "numeric"}  # RecBole's headers
_INDEX = re.compile(r"index|level_\d|Unnamed: 0(\.\d)?|__index_level_\d__")  # as pandas names it
_ROW_ID = re.compile(r"(?i:(.*[\W_])?(id|idx|row|rownum|no|nr|key))|.*[a-z]I[dD]")
_GROUPED = r"\d[\d.]*,\d[\d,.]*|\d{1,3}(?:[\p{Zs}']\d{3})+(?:[.,]\d+)?"  # 1,5 or 1,234.5 or 1 234


def infer(column: Column) -> str:
    """Or "ignore"."""
    if ":" in column.name and (declared := _TYPED.get(column.name.rpartition(":")[2])):
        return declared
    if not len(column.sample):
        return "ignore" if len(column.texts) == 1 else "categorical"
    _refuse_ambiguous_numbers(column)
    kind = next((kind.kind for kind in INFERRED if kind.recognises(column)), "categorical")
    return "ignore" if kind in ("integer", "categorical") and _numbers_the_rows(column) else kind


def _numbers_the_rows(column: Column) -> bool:
    """Such a column would give away the label of a file that was sorted by it."""
    table, rows = column.table, int(column.counts.sum())
    unnamed = column.name == "c0" and table.layout.get("header") and "c1" not in table.columns
    if (unnamed or _INDEX.fullmatch(column.name)) and len(column.sample_numbers):
        return len(column.texts) > rows / 4  # after a concat, each number comes a few times
    if len(column.texts) < rows or rows <= FEW:
        return False
    if not len(column.sample_numbers) or _ROW_ID.fullmatch(column.name):
        return True
    # A quantity with so many values at the smallest distance would also have had two that are equal.
    gaps = np.diff(np.sort(column.numbers[~np.isnan(column.numbers)]))
    return bool(np.count_nonzero(gaps == gaps.min()) >= FEW or np.nanmax(column.numbers) >= 1e15)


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
    measured = matching(texts, rf"{NUMBER}\pZ\pL{{1,7}}|\pL{{1,3}}[$\pZ]\d+\.\d+|\d+\.\d+\pL{{1,3}}")
    if len(texts) > FEW and measured.mean() > 0.5 and (measured | plain | matching(texts, r"\d+\pL+")).all():
        raise ValueError(f"{where} {texts[int(measured.argmax())].as_py()!r}: remove the unit, {otherwise}")
