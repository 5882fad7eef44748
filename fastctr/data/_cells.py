"""What a cell's text means: its one spelling, its number, and its items if it is a list."""

import codecs
import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ._arrow import TEXT, Texts, as_numpy, each, matching, rewritten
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


_RULES: list[tuple[str, Spelling]] = [
    (f"b(?:{_QUOTED})", each(lambda cell: bytes_text(_unquoted(cell)))),
    (_LIST, each(_list_text)),
    (r"set\(\)", each(lambda _: "")),
    (r"\s.*|.*\s|.*\r.*", each(lambda cell: cell.replace("\r\n", "\n").strip(SPACES + "\t\r\n"))),
    (r".*[^\x00-\x7f].*", lambda texts: pc.utf8_normalize(texts, "NFC")),
    # An exponent with no sign may be part of a hexadecimal id.
    (r"-?\d(?:\.\d+)?[eE][-+]\d\d?|-0(?:\.0+)?", each(_positional)),
    (r"-?(?:0|[1-9]\d*)\.0*", lambda texts: pc.replace_substring_regex(texts, r"\.0*$", "")),
    ("True|TRUE|False|FALSE", pc.ascii_lower),
    (r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d.*", in_utc),
    (DURATION, each(lambda cell: cell and duration_text(duration_nanoseconds(cell)))),
]
# All that any rule could change, and quick to compile: a request pays for each pattern that it uses.
_IRREGULAR = (
    r"[\s\[({]|set\(|b['\"]|-0$|T(?:rue|RUE)$|F(?:alse|ALSE)$"
    r"|.*(?:\s$|\r|[^\x00-\x7f]|\.0*$|\d[eE][-+]|\d:\d| day)"
)


def canonical(texts: Texts) -> Texts:
    """One spelling for each value, whichever program wrote it."""

    def by_rules(irregular: Texts) -> Texts:
        for pattern, rewrite in _RULES:
            irregular = rewritten(irregular, matching(irregular, pattern), rewrite)
        return irregular

    # Most ids are just letters and digits, which is much quicker to tell than a pattern.
    irregular = (
        ~as_numpy(pc.ascii_is_alnum(texts))
        | as_numpy(pc.ascii_is_upper(texts))
        | as_numpy(pc.ascii_is_title(texts))
    )
    if irregular.any():
        irregular[irregular] = matching(texts.filter(irregular), f"(?:{_IRREGULAR}).*")
    return rewritten(texts, irregular, by_rules)


def canonical_texts(cells: Sequence[object], spelling: Spelling = canonical) -> list[str]:
    """Of what a user typed, such as an id or an option."""
    return spelling(pa.array([str(cell).strip() for cell in cells], TEXT)).to_pylist()


def plain_numbers(texts: Texts) -> np.ndarray:
    """Each text's finite number, or NaN."""
    found, numeric = np.full(len(texts), np.nan), matching(texts, NUMBER)
    found[numeric] = as_numpy(texts.filter(numeric).cast(pa.float64()))
    return np.where(np.isinf(found), np.nan, found)


def numbers(texts: Texts) -> np.ndarray:
    """Also of money, of percentages as fractions, and of durations in seconds."""
    found = plain_numbers(texts)
    if not (np.isnan(found) & as_numpy(pc.not_equal(texts, ""))).any():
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
    return as_numpy(pc.is_in(pc.utf8_lower(texts), pc.utf8_lower(pa.array(words, TEXT))))


def absent(texts: Texts, missing: Sequence[str]) -> np.ndarray:
    """Which texts mean "missing" in a column of numbers."""
    found = among(texts, NOT_A_NUMBER)
    if missing:
        marks = pa.array(missing, TEXT)
        found |= as_numpy(pc.is_in(texts, marks)) | np.isin(plain_numbers(texts), plain_numbers(marks))
    return found


def items(texts: Texts, separator: str) -> tuple[Texts, np.ndarray]:
    """The trimmed items of all cells, empty ones too, and the cell that each is from."""
    listed = pc.match_substring(texts, JOINT)
    unended = pc.if_else(pc.ends_with(texts, JOINT), pc.utf8_slice_codeunits(texts, 0, -1), texts)
    lists = pc.split_pattern(
        pc.if_else(listed, unended, pc.replace_substring(texts, separator, JOINT)), JOINT
    )
    return pc.utf8_trim(lists.flatten(), SPACES), as_numpy(pc.list_parent_indices(lists))
