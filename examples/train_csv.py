"""Train a click model on a CSV file, fused and on the reference.

The file has a header and may be gzipped. Its label is 0 or 1. Every other column that has a name is read as a
category, and two cells are the same value when their trimmed text is the same.
"""

import argparse
import csv
import gzip
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from click_model import compare, split_rows
from torch import Tensor

LABELS = {"0": 0.0, "1": 1.0, "0.0": 0.0, "1.0": 1.0}


def read_rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with its line and its cells trimmed."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        reader, line = csv.reader(file, delimiter=delimiter, skipinitialspace=True), 1
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cell.partition("\n")[2].count(delimiter) >= len(row) - 1 > 0 for cell in row):
                    raise ValueError(f"line {line}: a quote is not closed, and swallows the rows below it")
                if any(cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(f"line {line}: {error}") from error
        except UnicodeDecodeError as error:
            raise ValueError(
                "this is not UTF-8 text: save it as UTF-8, and end a gzipped file's name in .gz"
            ) from error


def read_csv(path: Path, label: str, delimiter: str = ",") -> tuple[Tensor, Tensor, list[int]]:
    """The ids [N,F], the labels [N], and the number of distinct values in each field."""
    rows = read_rows(path, delimiter)
    line, header = next(rows, (0, []))
    if not header:
        raise ValueError("the file is empty")
    if len(header) == 1:
        raise ValueError(
            f"line {line}: the header has no delimiter {delimiter!r}: {header[0][:60]!r}. "
            "Pass the file's --delimiter, or remove what is above its header"
        )
    if header.count(label) != 1:
        raise ValueError(
            f"line {line}: the header must have one label column {label!r} (--label), and has {header}"
        )

    label_at = header.index(label)
    vocabularies: dict[int, dict[str, int]] = {
        at: {} for at, name in enumerate(header) if name not in ("", label)
    }
    if not vocabularies:
        raise ValueError(f"line {line}: the header names no column but the label")
    ids, labels = [], []
    for line, cells in rows:
        if len(cells) != len(header):
            raise ValueError(f"line {line}: {len(cells)} cells, where the header has {len(header)}")
        value = cells[label_at]
        if value not in LABELS:
            raise ValueError(f"line {line}: the label {label!r} must be 0 or 1, got {value!r}")
        labels.append(LABELS[value])
        ids.append([known.setdefault(cells[at], len(known)) for at, known in vocabularies.items()])
    if not ids:
        raise ValueError("there are no rows below the header")
    return torch.tensor(ids), torch.tensor(labels), [len(known) for known in vocabularies.values()]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--label", default="label", help="the label's column (default: label)")
    parser.add_argument("--delimiter", default=",", help=r"one character, or \t for a tab (default: a comma)")
    parser.add_argument(
        "--epochs", type=int, default=8, help="the validation split picks the best (default: 8)"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    delimiter = args.delimiter.replace(r"\t", "\t")
    if len(delimiter) != 1:
        parser.error(f"--delimiter must be one character, got {delimiter!r}")
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")

    try:
        ids, labels, field_sizes = read_csv(args.path, args.label, delimiter)
        splits = split_rows(ids, labels, args.seed)
    except (ValueError, OSError, EOFError, zlib.error) as error:
        sys.exit(f"{args.path}: {error}")
    print(f"{len(ids):,} rows, {len(field_sizes)} fields, {labels.mean():.1%} positive\n")
    compare(field_sizes, splits, args.epochs, args.seed)


if __name__ == "__main__":
    main()
