"""What an encoder of format 1 needs to give the same ids: its vocabularies are in a spelling of its own."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ._arrow import Texts, each, matching, rewritten
from ._cells import JOINT, Spelling, canonical
from ._readers.typed import arrow_text, float_text
from ._times import duration_text

_DAY = 86_400 * 10**6  # microseconds


def upgraded(content: dict[str, Any]) -> dict[str, Any]:
    """The content of encoder.json, in format 2."""
    features = content["features"]
    for feature in features:
        if "slots" in feature:
            feature["max_slots"] = feature["slots"]
    if features[0]["kind"] == "sparse":
        ranges = [{key: x for key, x in saved.items() if key not in ("kind", "by")} for saved in features]
        features = [{"kind": "sparse", "name": "features", "by": features[0]["by"], "ranges": ranges}]
    return content | {"version": 2, "layout": content["layout"] | {"spelling": 1}, "features": features}


def spelling_of(layout: Mapping[str, Any]) -> Spelling:
    return _spelling if layout.get("spelling") == 1 else canonical


def _spelling(texts: Texts) -> Texts:
    """Only 12.0 is 12, and True is true."""
    texts = pc.replace_substring_regex(texts, r"^(-?(?:0|[1-9]\d*))\.0+$", r"\1")
    return rewritten(texts, matching(texts, "True|TRUE|False|FALSE"), pc.ascii_lower)


def whole_float32_text(cells: pa.Array) -> Texts | None:
    """Up to the second spelling, a whole float32 had all the digits of its exact value."""
    return float_text(cells) if cells.type == pa.float32() else None


def parquet_text(cells: pa.Array) -> Texts | None:
    if pa.types.is_duration(cells.type):
        return each(str)(cells.cast(pa.int64()))
    if pa.types.is_struct(cells.type):
        return each(_nested_text)(cells)
    item = getattr(cells.type, "value_field", None)
    if item and (item.type == pa.float64() or pa.types.is_nested(item.type)):
        return each(lambda cell: "".join(_nested_text(x) + JOINT for x in cell if x is not None))(cells)
    if "binary" in str(cells.type) and not pa.types.is_nested(cells.type):
        return each(lambda cell: "".join(map(_byte_text, cell)))(cells)
    return whole_float32_text(cells)


def frame_text(cells: pa.Array) -> Texts | None:
    if getattr(cells.type, "tz", None):
        return arrow_text(cells.cast(pa.timestamp("us", "UTC"), safe=False))
    if pa.types.is_duration(cells.type):
        return each(_interval_text)(cells.cast(pa.duration("us"), safe=False).cast(pa.int64()))
    return whole_float32_text(cells)


def object_text(cell: Any) -> str:
    """Of a Python object in a DataFrame."""
    if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0:
        return "".join(f"{item}{JOINT}" for item in cell if item is not None)
    return str(cell)


def _nested_text(cell: Any) -> str:
    if isinstance(cell, dict):
        return "{" + ", ".join(f"'{key}': {_nested_text(x)}" for key, x in cell.items()) + "}"
    if isinstance(cell, list):
        return "[" + ", ".join(map(_nested_text, cell)) + "]"
    return "NULL" if cell is None else str(cell).lower() if isinstance(cell, bool) else str(cell)


def _byte_text(byte: int) -> str:
    return chr(byte) if 32 <= byte < 127 and chr(byte) not in "'\"\\" else f"\\x{byte:02X}"


def _interval_text(microseconds: int) -> str:
    """With months of 30 days."""
    sign = -1 if microseconds < 0 else 1
    days, rest = divmod(abs(microseconds), _DAY)
    counts = {"year": days // 360, "month": days // 30 % 12, "day": days % 30}
    words = [f"{sign * n} {unit}{'s' * (n != 1)}" for unit, n in counts.items() if n]
    return " ".join(words + [duration_text(sign * rest * 1000)] * bool(rest or not words))
