"""libFM (`label index:value ...`) and libffm (`label field:index:value ...`)."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import duckdb

from ._sql import Connection, cleaned, one_file
from ._table import Staged
from ._text import compression, lines

COLUMNS = ["label", "features"]
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
_ENTRIES = {"libfm": rf"\d{{1,18}}:{_NUMBER}", "libffm": rf"\d{{1,9}}:\d{{1,18}}:{_NUMBER}"}
_FORMS = {"libfm": "index:value", "libffm": "field:index:value"}


def _records(path: Path) -> Iterator[tuple[int, list[str]]]:
    with lines(path) as file:
        for line, content in enumerate(file, 1):
            if words := content.partition("#")[0].split():
                yield line, words


def sniff(path: Path) -> str | None:
    """The format, if the first row that has entries is in either."""
    for _, words in islice(_records(path), 100):
        entries = words[1:] if re.fullmatch(_NUMBER, words[0]) else words
        if entries:
            fits = (form for form, entry in _ENTRIES.items() if re.fullmatch(entry, entries[0]))
            return next(fits, None) if all(":" in word for word in entries) else None
    return None


def place(path: Path, index: int) -> str:
    return f"line {next(islice(_records(path), index, None))[0]}"


def stage(connection: Connection, staged: Staged, path: Path, form: str) -> None:
    """The label, NULL in a row that has none, and a list of (field, index, value)."""
    field = "split_part(w, ':', 1)::INTEGER" if form == "libffm" else "0"
    entry = f"""CASE WHEN regexp_full_match(w, '{_ENTRIES[form]}')
        THEN {{'field': {field}, 'index': split_part(w, ':', -2)::BIGINT,
               'value': split_part(w, ':', -1)::DOUBLE}}
        ELSE error('malformed entry') END"""
    query = f"""
        SELECT CASE WHEN labelled THEN {cleaned("words[1]")} END AS c0,
               list_transform(words[1 + labelled::INTEGER:], lambda w: {entry}) AS c1
        FROM (
            SELECT list_filter(split(replace(split_part(line, '#', 1), chr(9), ' '), ' '), lambda w: w <> '')
                AS words, NOT contains(words[1], ':') AS labelled
            FROM read_csv(
                $1, auto_detect = false, hive_partitioning = false, compression = $2, header = false,
                delim = $3, quote = '', escape = '', strict_mode = false, columns = {{'line': 'VARCHAR'}}))
        WHERE len(words) > 0"""
    try:
        staged.write(connection, query, one_file(path), compression(path), "\x01")
    except (duckdb.InvalidInputException, duckdb.IOException) as error:
        for line, words in _records(path):
            for word in words[":" not in words[0] :]:
                if not re.fullmatch(_ENTRIES[form], word):
                    raise ValueError(f"{path}, line {line}: expected {_FORMS[form]}, got {word!r}") from None
        raise ValueError(f"{path} cannot be read: {str(error).splitlines()[0]}") from error
