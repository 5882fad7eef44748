"""Train a click model on a CSV file, fused and on the reference.

The file has a header and may be compressed. Its label is 0 or 1, and every other column that has a name is a
category. It is read by `fastctr.data`, which needs the `train` extra.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from click_model import compare, split_rows
from torch import Tensor

from fastctr.data import Encoder, Features, read


def unnamed(columns: Sequence[str]) -> list[str]:
    """`read` calls column n `cn` if it has no name, like the index of pandas. A run of such names is real."""
    return [
        name
        for n, name in enumerate(columns)
        if name == f"c{n}" and {f"c{n - 1}", f"c{n + 1}"}.isdisjoint(columns)
    ]


def read_clicks(path: Path, label: str, delimiter: str = ",") -> tuple[Tensor, Tensor, list[int]]:
    """The ids [N,F], the labels [N], and the number of ids in each field."""
    table = read(path, delimiter=delimiter, header=True)
    features = Features(default="categorical", ignore=unnamed(table.columns), min_count=1)
    encoder = Encoder.fit(table, label=label, features=features)
    with tempfile.TemporaryDirectory() as folder:
        ((ids, _, _, labels),) = encoder.encode(table, folder).batches(len(table))
    return ids, labels, [field.size for field in encoder.fields]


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
        ids, labels, field_sizes = read_clicks(args.path, args.label, delimiter)
        splits = split_rows(ids, labels, args.seed)
    except (ValueError, OSError) as error:
        sys.exit(str(error))
    print(f"{len(ids):,} rows, {len(field_sizes)} fields, {labels.mean():.1%} positive\n")
    compare(field_sizes, splits, args.epochs, args.seed)


if __name__ == "__main__":
    main()
