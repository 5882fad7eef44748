"""DuckDB's settings, and what a cell's text means. A user's names and paths reach SQL only as parameters."""

import glob
import os
from pathlib import Path

import duckdb
import torch

Connection = duckdb.DuckDBPyConnection

# Joins the items of a list, and the parts of a cross.
JOINT = "\x1f"
TRUE, FALSE = ("true", "yes", "t", "y"), ("false", "no", "f", "n")
NOT_A_NUMBER = ("na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n")


def connect(scratch: str) -> Connection:
    """Work that does not fit in the memory limit spills to `scratch`."""
    connection = duckdb.connect(
        config={
            "threads": min(torch.get_num_threads(), 4),  # each holds a row group of its own
            "memory_limit": "1GiB",
            "temp_directory": os.path.join(scratch, "spill"),
            "enable_external_file_cache": False,
            "autoinstall_known_extensions": False,
        }
    )
    connection.execute("SET GLOBAL TimeZone = 'UTC'")
    return connection


def one_file(path: Path) -> str:
    """DuckDB's readers take patterns and URLs. This matches the one local file."""
    return glob.escape(str(path.absolute()))


def row(connection: Connection, query: str, *parameters: object) -> tuple:
    return connection.execute(query, parameters).fetchall()[0]


def text(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


def cleaned(cell: str) -> str:
    """One spelling for a trimmed cell, whatever wrote it: NULL if empty, 12 for 12.0, true for TRUE."""
    return rf"""CASE
        WHEN {cell} = '' THEN NULL
        WHEN ends_with({cell}, '0') AND contains({cell}, '.0')
            THEN regexp_replace({cell}, '^(-?(?:0|[1-9]\d*))\.0+$', '\1')
        WHEN {cell} = 'True' OR {cell} = 'TRUE' THEN 'true'
        WHEN {cell} = 'False' OR {cell} = 'FALSE' THEN 'false'
        ELSE {cell} END"""


def number(cell: str) -> str:
    """A finite number, or NULL."""
    cast = f"TRY_CAST({cell} AS DOUBLE)"
    return f"(CASE WHEN isfinite({cast}) AND NOT contains({cell}, '_') THEN {cast} END)"  # DuckDB takes 1_0
