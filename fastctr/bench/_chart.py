"""The chart of a report: a row for each op's headline case, and a panel for each comparison."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from .._catalog import CATALOG
from ._report import OURS, Record, gain, ratio, setting

_INK, _GREY, _BLUE, _TEAL = "#1f2328", "#656d76", "#1f6feb", "#1a9684"
_WIDTH, _LABELS, _ROW, _TOP, _BOTTOM = 10.0, 2.75, 0.56, 0.7, 0.42  # inches


def require_format(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--chart must end in an image format such as .png, .svg or .pdf, got {path}")


def draw(path: Path, machine: Record, cases: Sequence[Record]) -> None:
    cases = [case for case in cases if case["headline"]] or cases
    compiled = any(name.startswith("compiled") for case in cases for name in case["contenders"])
    best = "the best rival, torch.compile too" if compiled else "the best plain PyTorch"
    panels = [
        ("Speed-up", f"over {best}", "step_seconds", None, _BLUE),
        ("Speed-up", "over the form CTR libraries ship", "step_seconds", "usual", _BLUE),
        ("Less peak memory", "than the form CTR libraries ship", "peak_bytes", "usual", _TEAL),
    ]
    height = _TOP + _ROW * len(cases) + _BOTTOM
    figure = Figure(figsize=(_WIDTH, height), facecolor="white")
    margins = {"left": _LABELS / _WIDTH, "right": 0.99, "top": 1 - _TOP / height, "bottom": _BOTTOM / height}
    axes = figure.subplots(1, len(panels), gridspec_kw=margins | {"wspace": 0.08})
    gains = [gain(case, quantity, rival) or 1 for case in cases for _, _, quantity, rival, _ in panels]
    low, high = min(*gains, 1), max(*gains, 4)
    for ax, (title, subtitle, quantity, rival, colour) in zip(axes, panels, strict=True):
        ax.set(xscale="log", xlim=(low, high * (high / low) ** 0.25))
        _write(ax, title, (0, 1), (0, 22), size=12, weight="bold")
        _write(ax, subtitle, (0, 1), (0, 8), size=8.5, color=_GREY)
        _bars(ax, cases, [gain(case, quantity, rival) for case in cases], colour)
    for row, case in enumerate(cases):
        middle = (0, 1 - (row + 0.5) / len(cases))
        models = CATALOG[case["op"]].models if case["op"] in CATALOG else ""  # a later release may have more
        _write(axes[0], case["op"], middle, (-8, 6), size=11, weight="bold", ha="right")
        _write(axes[0], models, middle, (-8, -4.5), size=9, ha="right")
        _write(axes[0], case["shape"], middle, (-8, -14), size=7.5, color=_GREY, ha="right")
    footer = f"Forward plus backward. {setting(machine)}. Log scale from 1x."
    figure.text(0.99, 0.14 / height, footer, size=8, color=_GREY, ha="right")
    figure.savefig(path, dpi=160, bbox_inches="tight", pad_inches=0.15)


def _write(
    ax: Axes, text: str, at: tuple[float, float], offset: tuple[float, float], **style: object
) -> None:
    label = ax.annotate(text, at, offset, "axes fraction", "offset points", color=_INK)
    label.set(**style)


def _why_missing(case: Record) -> str:
    if not case["right"]:
        return "wrong result"
    return "rival out of memory" if case["contenders"][OURS] else "out of memory"


def _bars(ax: Axes, cases: Sequence[Record], gains: Sequence[float | None], colour: str) -> None:
    """Bars that start at 1x, so that a loss points left."""
    ax.barh(range(len(cases)), [(value or 1) - 1 for value in gains], left=1, height=0.58, color=colour)
    for row, (case, value) in enumerate(zip(cases, gains, strict=True)):
        text = ratio(value) if value else _why_missing(case)
        end = (max(value or 1, 1), row)
        ax.annotate(text, end, (4, 0), textcoords="offset points", va="center", size=11, color=_INK)
    ax.axvline(1, color=_GREY, linewidth=0.8)
    ax.set_ylim(len(cases) - 0.5, -0.5)
    ax.set_axis_off()
