"""Dates, times and durations that are written as text."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ._arrow import TEXT, Texts, as_numpy, matching, rewritten, starting, text

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"((?i:{'|'.join(_MONTHS)}))[a-z]*\.?"
DURATION = r"(?:(-?\d{1,9}) days?,? ?)?(?:([-+]?)(\d{1,9}):(\d\d):(\d\d)(?:\.(\d{1,9}))?)?"
_INSTANT = (
    r"^(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)"
    r"(?:,?[T ](?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9})\d*)?)?"
    r" ?(?P<half>[AaPp][Mm])?"
    r" ?(?:Z|UTC|GMT|(?P<sign>[-+])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?(?: UTC)?)?)?$"
)
# The usual forms of those, without a zone and with one. Arrow reads them much sooner.
_DAY, _CLOCK = r"(?:19|20)\d\d-\d\d-\d\d", r"[T ]\d\d:\d\d:\d\d(?:\.\d{1,9})?"
_ISO = {None: f"{_DAY}(?:{_CLOCK})?$", "UTC": rf"{_DAY}{_CLOCK}(?:Z|[-+]\d\d(?::\d\d)?)$"}
_NANOSECONDS = 10**9


def instants(texts: Texts, day_first: bool | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which texts are dates, their seconds since 1970 in UTC, and the nanoseconds after those.

    A date such as 01/02/2024 is read only if `day_first` says how.
    """
    for iso_zone, pattern in _ISO.items():
        if starting(texts, pattern).all():
            with suppress(pa.ArrowInvalid):  # such as February 30
                since_1970 = as_numpy(texts.cast(pa.timestamp("ns", iso_zone)).view(pa.int64()))
                return np.ones(len(texts), bool), since_1970 // _NANOSECONDS, since_1970 % _NANOSECONDS
    texts = rewritten(texts, ~matching(texts, r"\d{4}\D.*"), lambda others: _year_first(others, day_first))
    found = pc.extract_regex(texts, _INSTANT)

    def part(name: str) -> Texts:
        return pc.struct_field(found, name).fill_null(text(""))

    def number(name: str) -> np.ndarray:
        return as_numpy(pc.utf8_lpad(part(name), 1, "0").cast(pa.int64()))

    month, day, hour, minute, second = map(number, ("month", "day", "hour", "minute", "second"))
    months = ((number("year") - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1)
    valid = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    valid &= (hour <= 24) & (minute < 60) & (second <= 60)
    half = as_numpy(pc.index_in(pc.utf8_lower(part("half")), pa.array(["am", "pm"], TEXT)).fill_null(-1))
    hour = np.where(half < 0, hour, hour % 12 + 12 * half)
    zone = 60 * number("zone_hour") + number("zone_minute")
    minute = minute + np.where(as_numpy(pc.equal(part("sign"), text("-"))), zone, -zone)
    seconds = ((days.astype(np.int64) * 24 + hour) * 60 + minute) * 60 + second
    return valid, seconds, as_numpy(pc.utf8_rpad(part("fraction"), 9, "0").cast(pa.int64()))


def _year_first(texts: Texts, day_first: bool | None) -> Texts:
    rules = [
        (r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)", r"\1-\2-\3 \4:\5:\6"),
        (r"^(\d\d/\pL{3}/\d{4}):", r"\1 "),  # of web servers
        (r"^\pL{3} (\pL{3}) +(\d\d?) ([\d:]{8}) (\d{4})$", r"\1 \2 \4 \3"),  # of C
        (rf"^(?:[A-Z][a-z]+, )?(\d\d?)[ /-]{_MONTH}[ /-](\d{{4}})", r"\3-\2-\1"),
        (rf"^(?:[A-Z][a-z]+, )?{_MONTH} (\d\d?),? (\d{{4}})", r"\3-\1-\2"),
        *((rf"(?i)-{name}-", f"-{n}-") for n, name in enumerate(_MONTHS, 1)),
    ]
    if day_first is not None:
        rules += [
            (r"^(\d\d?/\d\d?/)([0-6]\d)\b", r"\120\2"),
            (r"^(\d\d?/\d\d?/)([7-9]\d)\b", r"\119\2"),
            (r"^(\d\d\.\d\d\.)(\d\d) ", r"\120\2 "),
            (r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4})", r"\3-\2-\1" if day_first else r"\3-\1-\2"),
        ]
    for pattern, replacement in rules:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def in_utc(texts: Texts) -> Texts:
    """Each instant as 2024-12-31 23:59:59.5, or at midnight as its date. Other texts stay."""
    valid, seconds, nanoseconds = instants(texts)
    whole = pa.array(seconds * valid, pa.timestamp("s")).cast(TEXT)
    if valid.all() and not nanoseconds.any():
        return pc.replace_substring(whole, " 00:00:00", "")
    fraction = pc.utf8_lpad(pa.array(nanoseconds).cast(TEXT), 9, "0")
    joined = without_zero_fraction(pc.binary_join_element_wise(whole, fraction, text(".")))
    return pc.if_else(valid, pc.replace_substring_regex(joined, " 00:00:00$", ""), texts)


def without_zero_fraction(clocks: Texts) -> Texts:
    return pc.replace_substring_regex(clocks, r"(\.\d*[1-9])0*$|\.0*$", r"\1")


def duration_nanoseconds(cell: str) -> int:
    """Of a text that matches DURATION, as pandas and Python write them."""
    found = re.fullmatch(DURATION, cell)
    assert found
    days, sign, hours, minutes, seconds, fraction = found.groups("0")
    clock = ((int(hours) * 60 + int(minutes)) * 60 + int(seconds)) * _NANOSECONDS + int(
        fraction.ljust(9, "0")
    )
    return int(days) * 86_400 * _NANOSECONDS + (-clock if sign == "-" else clock)


def duration_text(nanoseconds: int) -> str:
    """As 26:00:00.5, which is also how a time of day is written."""
    seconds, fraction = divmod(abs(nanoseconds), _NANOSECONDS)
    clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return "-" * (nanoseconds < 0) + clock + f".{fraction:09}".rstrip("0").rstrip(".")
