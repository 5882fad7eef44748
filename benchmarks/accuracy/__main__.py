"""Trains on real data and merges each result into a JSON file. Exits with 1 if a target is missed."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from . import ctr, matching
from .entry import Entry, Record, misses

ENTRIES = (*ctr.ENTRIES, *matching.ENTRIES)
RESULTS = Path(__file__).parents[1] / "results" / "accuracy.json"


def select(entries: Sequence[Entry], names: Sequence[str]) -> list[Entry]:
    """A name picks the entries that have it as whole parts of theirs: "frappe", "fm" or "frappe/fm"."""

    def picks(name: str, entry: Entry) -> bool:
        return f"/{name}/".lower() in f"/{entry.name}/".lower()

    for name in names:
        if not any(picks(name, entry) for entry in entries):
            raise ValueError(f"{name!r} is none of: {', '.join(entry.name for entry in entries)}")
    return [entry for entry in entries if not names or any(picks(name, entry) for name in names)]


def merge(path: Path, name: str, record: Record) -> None:
    records = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(dict(sorted((records | {name: record}).items())), indent=1) + "\n")


def summary(name: str, record: Record) -> str:
    test = record["metrics"]["test"]
    cells = [f"{metric} {value:.4f}" for metric, value in test.items() if isinstance(value, float)]
    cells += [f"published {metric} {value:.4f}" for metric, value in record["published"].items()]
    cells += [f"MISSED {metric} {record['targets'][metric]:.4f}" for metric in misses(record)]
    return f"{name:<28} {', '.join(cells)}"


def main(argv: Sequence[str] | None = None, entries: Sequence[Entry] = ENTRIES) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("folder", type=Path, help="the data, laid out as in docs/accuracy.md")
    parser.add_argument(
        "--only",
        nargs="+",
        default=[],
        metavar="NAME",
        help="entries or parts of them: frappe, fm, frappe/fm",
    )
    parser.add_argument("--json", type=Path, default=RESULTS, metavar="FILE", help="default: %(default)s")
    args = parser.parse_args(argv)
    try:
        chosen = select(entries, args.only)
    except ValueError as error:
        parser.error(str(error))
    needed = {path for entry in chosen for path in entry.paths(args.folder).values()}
    if absent := sorted(str(path) for path in needed if not path.is_file()):
        parser.error(f"no such file: {', '.join(absent)}. See docs/accuracy.md, or use --only")
    args.json.parent.mkdir(parents=True, exist_ok=True)

    records = {}
    for entry in chosen:
        print(f"== {entry.name}", flush=True)
        records[entry.name] = entry.run(args.folder)
        merge(args.json, entry.name, records[entry.name])
    print("\nOn the test splits:", *(summary(*item) for item in records.items()), sep="\n")
    return int(any(map(misses, records.values())))


if __name__ == "__main__":
    sys.exit(main())
