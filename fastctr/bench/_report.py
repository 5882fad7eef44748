"""A report as JSON, as text and as Markdown. A step is one forward plus backward."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Record = dict[str, Any]

OURS = "fastctr"
_FORMAT = 1
_COLUMNS = "{:<18}{:>11}{:>9}{:>13}{:>9}{:>10}{:>9}{:>9}{:>9}"


def save(path: Path, machine: Record, cases: Sequence[Record]) -> None:
    path.write_text(json.dumps({"format": _FORMAT, "machine": machine, "cases": cases}, indent=1) + "\n")


def load(path: Path) -> tuple[Record, list[Record]]:
    try:
        report = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if (
        not isinstance(report, dict)
        or report.get("format") != _FORMAT
        or not {"machine", "cases"} <= set(report)
    ):
        raise ValueError(f"{path} is not a report of `fastctr bench --json` in format {_FORMAT}")
    return report["machine"], report["cases"]


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:.{max(0, 2 - exponent)}f}"


def ratio(value: float | None) -> str:
    if value is None:
        return "-"
    decimals = 0 if value >= 9.95 else 1 if value >= 0.995 else 2
    return f"{value:.{decimals}f}x"


def gain(case: Record, quantity: str, rival: str | None = None) -> float | None:
    """A rival's quantity over ours; by default the best rival's. None where either was not measured."""
    measured = {name: result[quantity] for name, result in case["contenders"].items() if result}
    ours = measured.pop(OURS, None)
    theirs = measured.get(rival) if rival else min(measured.values(), default=None)
    return theirs / ours if ours and theirs is not None else None


def setting(machine: Record) -> str:
    threads = f"{machine['threads']} thread{'s' * (machine['threads'] > 1)}"
    precision = "TF32 allowed" if machine.get("tf32", True) else "no TF32"
    where = [machine["isa"], threads] if machine["device"] == "cpu" else [precision]
    where += ["graph replays"] if machine.get("graphs") else []
    where += [f"MKL's {machine['mkl']} kernels"] if machine.get("mkl") and machine["device"] == "cpu" else []
    return ", ".join([machine["processor"], *where, machine["dtype"], f"torch {machine['torch']}"])


def _limits(machine: Record) -> str:
    bandwidth, rate = (figure(machine[key] / 1e9) for key in ("bytes_per_second", "flops_per_second"))
    return f"The floor is a step's least bytes at {bandwidth} GB/s or least operations at {rate} GFLOP/s."


def text_heading(machine: Record) -> str:
    lines = [
        setting(machine),
        "usual: the form that CTR libraries ship. tuned: the fastest plain PyTorch that we know.",
        f"A step is forward plus backward. Medians of {machine['rounds']} turns; 2.0x is twice our time.",
        _limits(machine),
    ]
    return "\n".join(lines) + "\n"


def text_case(case: Record) -> str:
    error = "not finite" if case["error"] is None else f"{case['error']:.0e}"
    title = f"{case['op']} {case['shape']}"
    if not case["right"]:
        return f"{title}\n  WRONG, so not timed: its error against the float64 reference is {error}\n"
    routes = ", ".join(route.partition(".")[2] for route in case.get("routes", []))
    lines = [
        f"{title} (error {error})",
        *([f"  route {routes}"] if routes else []),
        _COLUMNS.format("", "forward ms", "", "step ms", "", "peak MB", "GB/s", "GFLOP/s", "x floor"),
    ]
    for name, result in case["contenders"].items():
        if result is None:
            lines.append(f"  {name:<16}out of memory")
            continue
        cells = [f"  {name}"]
        for quantity in ("forward_seconds", "step_seconds"):
            cells += [
                figure(result[quantity] * 1e3),
                "" if name == OURS else ratio(gain(case, quantity, name)),
            ]
        step = result["step_seconds"]
        rest = (result["peak_bytes"] / 1e6, case["bytes"] / step / 1e9, case["flops"] / step / 1e9)
        lines.append(_COLUMNS.format(*cells, *map(figure, (*rest, step / case["floor_seconds"]))))
    return "\n".join([*lines, *(f"  {note}" for note in _eager_notes(case))]) + "\n"


def _eager_notes(case: Record) -> list[str]:
    return [f"{name} could not be captured, and was timed eagerly" for name in case.get("not_captured", [])]


def markdown(machine: Record, cases: Sequence[Record]) -> str:
    """One line a case, for forward plus backward."""
    rivals = list(dict.fromkeys(name for case in cases for name in case["contenders"] if name != OURS))
    heads = [f"{name} ms" for name in (OURS, *rivals)]
    heads += ["over usual", "over best", "x floor", "peak MB", "usual peak MB"]
    rows = [["op", "shape", *heads], ["---", "---", *["---:"] * len(heads)]]
    for case in cases:
        cells = [_cell(case, name, "step_seconds", 1e-3) for name in (OURS, *rivals)]
        cells += [ratio(gain(case, "step_seconds", "usual")), ratio(gain(case, "step_seconds"))]
        cells += [_cell(case, OURS, "step_seconds", case["floor_seconds"])]
        cells += [_cell(case, name, "peak_bytes", 1e6) for name in (OURS, "usual")]
        rows.append([f"`{case['op']}`", case["shape"], *cells])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    notes = "".join(f"\n\n`{c['op']}` {c['shape']}: {note}." for c in cases for note in _eager_notes(c))
    return f"Forward plus backward on {setting(machine)}.\n{_limits(machine)}\n\n{table}{notes}"


def _cell(case: Record, name: str, quantity: str, unit: float) -> str:
    if name not in case["contenders"]:
        return "-" if case["right"] else "wrong"
    result = case["contenders"][name]
    return "out of memory" if result is None else figure(result[quantity] / unit)
