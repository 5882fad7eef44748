"""Prints the figures of the README and the manual again, from benchmarks/results.

python -m benchmarks.figures
"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from fastctr import models
from fastctr.bench import _report
from fastctr.models.blocks import CTRModel

from ._table import RESULTS, Table
from .accuracy import tables as accuracy

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def ops() -> str:
    return _report.markdown(*_report.load(RESULTS / "cpu.json"))


def recipes() -> Table:
    table = Table(["model", "options", "Adagrad's rate", "Adam's rate"], text_columns=2)
    for name in sorted(models.__all__, key=str.lower):
        model = getattr(models, name)
        if isinstance(model, type) and issubclass(model, CTRModel) and model is not CTRModel:
            recipe = model.recipe
            options = ", ".join(f"`{key} = {json.dumps(value)}`" for key, value in recipe.options.items())
            table.rows.append([f"`{name}`", options, f"{recipe.table_rate:g}", f"{recipe.rate:g}"])
    return table


def _span(gains: list[float]) -> str:
    return f"{_report.ratio(min(gains))} to {_report.ratio(max(gains))}"


def _saved_gains(name: str, column: str) -> list[float]:
    table = Table.saved(name)
    cells = [row[table.heading.index(column)] for row in table.rows]
    return [float(cell.removesuffix("x")) for cell in cells if cell.endswith("x")]


def headline() -> Table:
    machine, cases = _report.load(RESULTS / "cpu.json")
    over_best = [_report.gain(case, "step_seconds") for case in cases]
    over_usual = [_report.gain(case, "step_seconds", "usual") for case in cases]
    rows = [
        [
            "[the ops](docs/benchmarks.md#the-ops), forward plus backward",
            "the best of tuned PyTorch and `torch.compile`",
            f"{_span(over_best)}, mean {geometric_mean(over_best):.1f}x",
        ],
        ["", "the form that CTR libraries ship", _span(over_usual)],
        [
            "[`accelerate`](docs/benchmarks.md#other-libraries-models), a whole training step",
            "each library's own model",
            _span(_saved_gains("accelerate_steps", "gain")),
        ],
        [
            "[from a file to LR, FM or FFM](docs/benchmarks.md#from-a-file-to-a-model)",
            "xLearn",
            _span(_saved_gains("xlearn", "gain")),
        ],
    ]
    return Table(["what", "beside", "gain"], rows, text_columns=2, machine=_report.setting(machine))


_COMPUTED: dict[str, Callable[[], object]] = {
    "headline": headline,
    "ops": ops,
    "recipes": recipes,
    "frappe": accuracy.frappe,
    "histories": accuracy.histories,
    "defaults": accuracy.defaults,
    "matching": accuracy.matching,
    "pcrec": accuracy.pcrec,
}


def filled(page: str) -> str:
    """The page with each block of figures made afresh. A name that is not computed is a saved table's."""

    def fill(block: re.Match[str]) -> str:
        start, name, end = block.groups()
        make = _COMPUTED.get(name, partial(Table.saved, name))
        return f"{start}\n{make()}\n\n{end}"

    return _BLOCK.sub(fill, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text()))
