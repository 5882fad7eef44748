"""What a cell's text means: its one spelling, its number, and its items if it is a list."""

import codecs
import re
import string
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ._arrow import (
    TEXT,
    Texts,
    all_but,
    as_numpy,
    each,
    holding,
    kept,
    matching,
    rewritten,
    starting,
    text,
    utf8,
)
from ._times import DURATION, duration_nanoseconds, duration_text, in_utc

JOINT = "\x1f"  # ends each item of a list, and joins the parts of a cross
SPACES = " \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
TRUE, FALSE = ("true", "yes", "t", "y"), ("false", "no", "f", "n")
NOT_A_NUMBER = ("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n", "<na>", "nat")
NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
CURRENCY = "[$€£¥₹₩₽]"
Spelling = Callable[[Texts], Texts]

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM = rf"(?:np\.\w+\()?(?:{_QUOTED}|{NUMBER}|None|null|nan|NaN|[Tt]rue|[Ff]alse)\)?"
_WORD = r"[\w.-]+"
_LIST = "|".join(
    [
        rf"\[\s*(?:{_ITEM}(?:[,\s]+{_ITEM})*\s*)?\]",
        rf"\({_ITEM},(?:\s*{_ITEM},?)*\)",
        rf"\{{{_ITEM}(?:, {_ITEM})*\}}",
        rf"\[{_WORD}(?:, ?{_WORD})+\]",  # as Spark writes them
    ]
)
_ITEMS = re.compile(rf"""(?:np\.\w+\()?({_QUOTED}|[^][(){{}}'",\s]+)""")


def _unquoted(literal: str) -> bytes | str:
    """Of Python's or JSON's text or bytes."""
    inside = literal.removeprefix("b")[1:-1].replace("\\/", "/")
    plain = codecs.decode(inside.encode("latin-1", "backslashreplace"), "unicode_escape", "replace")
    if literal.startswith("b"):
        return plain.encode("latin-1", "replace")
    return plain.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON escapes in pairs


def bytes_text(cell: bytes | str) -> str:
    return cell if isinstance(cell, str) else cell.decode("utf-8", "backslashreplace")


def _list_text(cell: str) -> str:
    found = ("" if item in ("None", "null", "nan", "NaN") else item for item in _ITEMS.findall(cell))
    return "".join(
        bytes_text(_unquoted(item) if item.endswith(("'", '"')) else item) + JOINT for item in found
    )


def _positional(cell: str) -> str:
    number = float(cell)
    return str(int(number)) if number.is_integer() else np.format_float_positional(number, trim="-")


# Each rule has a clue, a pattern and a rewriting. The clue matches the start of every text that the rule
# could change, both in RE2 and in Python's `re`.
_RULES: list[tuple[str, str, Spelling]] = [
    ("b['\"]", f"b(?:{_QUOTED})", each(lambda cell: bytes_text(_unquoted(cell)))),
    (r"[\[({]", _LIST, each(_list_text)),
    (r"set\(", r"set\(\)", each(lambda _: "")),
    (
        r"\s|.*(?:\s$|\r)",
        r"\s.*|.*\s|.*\r.*",
        each(lambda cell: cell.replace("\r\n", "\n").strip(SPACES + "\t\r\n")),
    ),
    (r".*[^\x00-\x7f]", r".*[^\x00-\x7f].*", lambda texts: pc.utf8_normalize(texts, "NFC")),
    # An exponent with no sign may be part of a hexadecimal id.
    (r"[-\d.]+[eE][-+]\d\d?$|-0[.0]*$", r"-?\d(?:\.\d+)?[eE][-+]\d\d?|-0(?:\.0+)?", each(_positional)),
    (r"-?\d+\.0*$", r"-?(?:0|[1-9]\d*)\.0*", lambda texts: pc.replace_substring_regex(texts, r"\.0*$", "")),
    ("(?:True|TRUE|False|FALSE)$", "True|TRUE|False|FALSE", pc.ascii_lower),
    (r"\d{4}-.*\d:\d", r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*", in_utc),
    (
        r"[-+]?\d+(?::\d| day)",
        DURATION,
        each(lambda cell: cell and duration_text(duration_nanoseconds(cell))),
    ),
]
_ANY_CLUE = "|".join(clue for clue, _, _ in _RULES)
# No clue matches a text that has only plain characters, as most ids do. Nor does one match ASCII with no \r
# that starts with a plain letter and ends with a plain character. T and F start True and False.
_LETTERS = re.sub("[TF]", "", string.ascii_letters)
_NOT_LETTER, _NOT_PLAIN = all_but(_LETTERS), all_but(_LETTERS + string.digits + "_|/@#=&;," + JOINT)
_NOT_DECIMAL = all_but(string.digits + ".-")


def canonical(texts: Texts) -> Texts:
    """One spelling for each value, whichever program wrote it."""
    content, bounds = utf8(texts)
    irregular = holding(content, bounds, _NOT_PLAIN)
    if irregular.any() and content.isascii() and b"\r" not in content:
        firsts, lasts = (
            np.frombuffer(content, np.uint8).take(n, mode="clip") for n in (bounds[:-1], bounds[1:] - 1)
        )
        irregular &= np.frombuffer(_NOT_LETTER, bool).take(firsts) | np.frombuffer(_NOT_PLAIN, bool).take(
            lasts
        )
    if not irregular.any():
        return texts
    irregular[irregular] = starting(kept(texts, irregular), _ANY_CLUE)
    return rewritten(texts, irregular, _by_rules)


def _by_rules(texts: Texts) -> Texts:
    for clue, pattern, rewrite in _RULES:
        if starting(texts, clue).any():
            texts = rewritten(texts, matching(texts, pattern), rewrite)
    return texts


def trimmed(texts: Texts) -> Texts:
    content = utf8(texts)[0]
    if not content.isascii():
        return pc.utf8_trim(texts, SPACES)
    return pc.ascii_trim(texts, " ") if b" " in content else texts


def canonical_texts(cells: Sequence[object], spelling: Spelling = canonical) -> list[str]:
    """Of what a user typed, such as an id or an option."""
    return spelling(pa.array([str(cell).strip() for cell in cells], TEXT)).to_pylist()


def _decimals(texts: Texts) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of texts such as -12.5, with NaN for the rest, and which of the rest are not empty."""
    content, bounds = utf8(texts)
    found, filled = np.full(len(texts), np.nan), bounds[1:] > bounds[:-1]
    decimal = filled & ~holding(content, bounds, _NOT_DECIMAL)
    with suppress(pa.ArrowInvalid):  # such as 1.2.3. Of these characters, Arrow takes just what NUMBER does.
        found[decimal] = as_numpy(kept(texts, decimal).cast(pa.float64()))
    found[np.isinf(found)] = np.nan
    return found, filled & np.isnan(found)


def plain_numbers(texts: Texts) -> np.ndarray:
    """Each text's finite number, or NaN."""
    found, others = _decimals(texts)
    if others.any():
        others[others] = matching(kept(texts, others), NUMBER)
        found[others] = as_numpy(kept(texts, others).cast(pa.float64()))
        found[np.isinf(found)] = np.nan
    return found


def numbers_and_gaps(texts: Texts, missing: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The `numbers`, but NaN for the texts that are `absent`, and which those are."""
    found, others = _decimals(texts)
    gone = gaps(found, missing)
    if others.any():
        gone[others] = absent(kept(texts, others), missing)
        if (others := others & ~gone).any():
            found[others] = numbers(kept(texts, others))
    found[gone] = np.nan
    return found, gone


def gaps(x: np.ndarray, missing: Sequence[str]) -> np.ndarray:
    """Which numbers mean "missing"."""
    gone = np.isnan(x)
    for mark in _marked_numbers(tuple(missing)):
        gone |= x == mark
    return gone


@lru_cache
def _marked_numbers(missing: tuple[str, ...]) -> list[float]:
    return plain_numbers(pa.array(missing, TEXT)).tolist()


def numbers(texts: Texts) -> np.ndarray:
    """Also of money, of percentages as fractions, and of durations in seconds."""
    found = plain_numbers(texts)
    if not (np.isnan(found) & as_numpy(pc.not_equal(texts, text("")))).any():
        return found
    amount = rf"(?:{CURRENCY} ?)?{NUMBER}(?:\pZ?(?:{CURRENCY}|%))?"
    marked = np.isnan(found) & matching(texts, rf"[-+\x{{2212}}]?{amount}|\({amount}\)")
    if marked.any():
        signed = pc.replace_substring_regex(
            texts.filter(marked), r"^[(\x{2212}]", "-"
        )  # (5) is accountants' -5
        bare = plain_numbers(pc.replace_substring_regex(signed, rf"{CURRENCY}|[%)]|\pZ", ""))
        found[marked] = np.where(matching(signed, ".*%.*"), bare / 100, bare)
    clocks = matching(texts, r"-?\d{1,9}:\d\d:\d\d(?:\.\d{1,9})?")
    found[clocks] = [duration_nanoseconds(cell) / 1e9 for cell in texts.filter(clocks).to_pylist()]
    return found


def among(texts: Texts, words: Sequence[str]) -> np.ndarray:
    """In any letter case."""
    return as_numpy(pc.is_in(pc.utf8_lower(texts), _lowered(tuple(words))))


@lru_cache
def _lowered(words: tuple[str, ...]) -> Texts:
    return pc.utf8_lower(pa.array(words, TEXT))


def absent(texts: Texts, missing: Sequence[str]) -> np.ndarray:
    """Which texts mean "missing" in a column of numbers."""
    found = among(texts, NOT_A_NUMBER)
    if missing:
        marks = pa.array(missing, TEXT)
        found |= as_numpy(pc.is_in(texts, marks)) | np.isin(
            plain_numbers(texts), _marked_numbers(tuple(missing))
        )
    return found


def items(texts: Texts, separator: str) -> tuple[Texts, np.ndarray]:
    """The trimmed items of all cells, empty ones too, and the cell that each is from."""
    listed = pc.match_substring(texts, JOINT)
    unended = pc.if_else(pc.ends_with(texts, JOINT), pc.utf8_slice_codeunits(texts, 0, -1), texts)
    lists = pc.split_pattern(
        pc.if_else(listed, unended, pc.replace_substring(texts, separator, JOINT)), JOINT
    )
    return trimmed(lists.flatten()), as_numpy(pc.list_parent_indices(lists))
