"""A column's kind, from its name and the counts of its values in the training rows."""

import re

from ._sql import JOINT, Connection, row, text
from ._table import Table

_FEW = 20  # so few different integers are as well served by an id each
_ID_WORDS = {"id", "uid", "user", "item", "cat", "category", "code", "zip", "key", "hash", "ip"}
_QUANTITY_WORDS = {
    "age",
    "price",
    "amount",
    "count",
    "cnt",
    "num",
    "income",
    "duration",
    "total",
    "timestamp",
}
_WRITTEN = r"[-+]?(\d[\d.]*,\d[\d,.]*|\d{1,3}([\p{Zs}']\d{3})+([.,]\d+)?)"  # 1,5 or 1,234.5 or 1 234
_TYPED = {"token": "categorical", "token_seq": "multi", "float": "numeric"}  # RecBole's headers


def infer(connection: Connection, table: Table, name: str) -> str:
    """Reads `counts`: each cell, its `n` rows, its number `x`, and whether it is `absent` as a number."""
    if ":" in name and (declared := _TYPED.get(name.rpartition(":")[2])):
        return declared
    # The index that pandas writes would give away the label of a file that was sorted by it.
    unnamed = name == "c0" and table.layout.get("header") and "c1" not in table.columns
    if unnamed or name in ("__index_level_0__", "Unnamed: 0"):
        (integers,) = row(connection, "SELECT count_if(x = trunc(x)) FROM counts")
        if integers and integers > len(table) / 4:  # after a concat, each comes a few times
            return "ignore"
    filled, distinct, numbers, lists, piped, written, codes, fractions, low, high = row(
        connection,
        rf"""SELECT sum(n), count(*), count(x), bool_or(contains(cell, {text(JOINT)})),
            count_if(contains(cell, '|')),
            count_if(x IS NULL AND regexp_full_match(cell, $1)),
            bool_or(x IS NOT NULL AND regexp_full_match(cell, '0\d+|\d{{16,}}')),
            bool_or(x <> trunc(x)), min(x), max(x)
        FROM counts WHERE NOT absent""",
        _WRITTEN,
    )
    if not distinct:
        return "ignore" if row(connection, "SELECT count(*) FROM counts") == (1,) else "categorical"
    if lists or piped > distinct / 4:
        return "multi"
    if written and written + numbers == distinct:
        (example,) = row(connection, "SELECT min(cell) FROM counts WHERE x IS NULL AND NOT absent")
        raise ValueError(
            f"{table._origin.name}: column {name!r} holds {example!r}. For a decimal comma, set decimal to "
            '","; remove thousands separators; or else give the column a kind, such as categorical'
        )
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    # A stray word among numbers does not make them categories: it is reported when they are fitted.
    if numbers >= 0.9 * distinct and not codes and (fractions or not _ID_WORDS.intersection(words[-1:])):
        span = high - low
        (near,) = row(connection, "SELECT sum(n) FROM counts WHERE x <= $1", low + span / 20)
        long_tail = distinct > _FEW and near > filled / 2 and abs(low) < span / 20
        gaps = distinct < 0.9 * (span + 1)  # ids are dealt out one after another
        named = bool(_QUANTITY_WORDS.intersection(words))
        if long_tail and (fractions or gaps or named):
            return "bucketed"
        scattered = distinct > filled / 2 and distinct < span / 2
        if fractions or (distinct > _FEW and (named or scattered or low < -1)):
            return "numeric"
    return "ignore" if _FEW < distinct == len(table) else "categorical"
