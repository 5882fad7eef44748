"""A benchmark's result as a table. It is printed, and a whole run also saves it for the manual."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

import fastctr
from fastctr.bench._mkl import mkl_setting
from fastctr.bench._report import setting
from fastctr.bench._run import processor

RESULTS = Path(__file__).parent / "results"


def this_machine() -> str:
    return setting(
        {
            "processor": processor(torch.device("cpu")),
            "device": "cpu",
            "dtype": "float32",
            "threads": torch.get_num_threads(),
            "isa": fastctr.build_info()["isa"],
            "mkl": mkl_setting(),
            "torch": str(torch.__version__),
        }
    )


@dataclass
class Table:
    heading: list[str]
    rows: list[list[str]] = field(default_factory=list)
    text_columns: int = 1  # the others hold numbers
    machine: str = ""
    note: str = ""

    def __str__(self) -> str:
        rule = ["---"] * self.text_columns + ["---:"] * (len(self.heading) - self.text_columns)
        lines = "\n".join(f"| {' | '.join(row)} |" for row in (self.heading, rule, *self.rows))
        return "\n\n".join(filter(None, [lines, self.note, self.machine and f"Measured on {self.machine}."]))

    def report(self, name: str, *, save: bool) -> None:
        self.machine = self.machine or this_machine()
        print(self)
        if save:
            (RESULTS / f"{name}.json").write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def saved(cls, name: str) -> "Table":
        return cls(**json.loads((RESULTS / f"{name}.json").read_text()))
