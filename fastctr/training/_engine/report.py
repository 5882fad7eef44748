"""What a run shows: lines, a progress bar and the learning curves."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..._atomic import replacing
from .metrics import by_label, flattened
from .types import Metrics


def metrics_line(metrics: Metrics) -> str:
    parts = []
    for label, own in by_label(metrics).items():
        words = [f"{name} {'undefined' if x is None else f'{x:.4f}'}" for name, x in own.items()]
        parts.append(" ".join([f"[{label}]", *words] if label else words))
    return " ".join(parts)


@dataclass(frozen=True)
class Console:
    """Writes to standard error. The bar appears only on a terminal."""

    quiet: bool
    prefix: str = ""

    def say(self, text: str) -> None:
        if not self.quiet:
            print(self.prefix + text, file=sys.stderr, flush=True)

    def bar(self, title: str, done: int, total: int) -> Any:
        from tqdm import tqdm

        hidden = self.quiet or None
        return tqdm(
            desc=self.prefix + title, initial=done, total=total, unit="batch", leave=False, disable=hidden
        )


def draw_curves(path: Path, results: dict[str, Any]) -> None:
    """The losses together, each other metric, and the calibration: by epoch, or along an online pass."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    online = "online" in results
    axis, split, history = ("rows", "online", "online_history") if online else ("epoch", "valid", "history")
    points, calibration = results[history], results.get("calibration_curve")
    panels = _panels(points, split)
    count = len(panels) + bool(calibration)
    figure = Figure(figsize=(3.6 * count, 3.2))
    figure.subplots_adjust(0.2 / count, 0.16, 1 - 0.05 / count, 0.8, wspace=0.3)
    row = figure.subplots(1, count, squeeze=False)[0]
    for axes, (title, curves) in zip(row, panels.items(), strict=False):
        for name, values in curves.items():
            style = {"color": "grey", "linestyle": "--"} if name == "constant" else {}
            axes.plot([point[axis] for point in points], values, marker=".", label=name, **style)
        defined = any(x is not None for values in curves.values() for x in values)
        axes.set(title=title if defined else f"{title}: undefined", xlabel=axis)
        axes.xaxis.set_major_locator(MaxNLocator(4, min_n_ticks=1, integer=points[0][axis] % 1 == 0))
        axes.legend()
        if not online:
            axes.axvline(results["best_epoch"], color="grey", linestyle=":")
    if calibration:
        _draw_calibration(row[-1], calibration if isinstance(calibration, dict) else {"": calibration})
    figure.suptitle(results["model"] + ("" if online else f", kept at epoch {results['best_epoch']:g}"))
    with replacing(path) as partial:
        figure.savefig(partial, format="png")


def _draw_calibration(axes: Any, curves: dict[str, list[dict[str, float]]]) -> None:
    for name, curve in curves.items():
        scores, labels = ([point[key] for point in curve] for key in ("score", "label"))
        axes.plot(scores, labels, marker=".", label=_as_text(name))
    axes.axline((scores[0], scores[0]), slope=1, color="grey", linestyle="--")
    axes.set(title="calibration", xlabel="mean score", ylabel="mean label")
    if len(curves) > 1:
        axes.legend()


def _as_text(name: str) -> str:
    """matplotlib reads what stands between dollars as a formula, and hides a name that starts with _."""
    return " " * name.startswith("_") + name.replace("$", r"\$")


def _panels(points: list[dict[str, Any]], split: str) -> dict[str, dict[str, list[Any]]]:
    """For each title, its curves by name."""
    records = [flattened(point.get(split, {})) for point in points]
    metrics = {name: [record[name] for record in records] for name in records[0]}
    loss = next((name for name in ("log_loss", "rmse") if name in metrics), "loss")
    curves = {}
    if "loss" in points[0]:
        curves["training"] = [point["loss"] ** 0.5 if loss == "rmse" else point["loss"] for point in points]
    curves |= {
        name: metrics[key]
        for name, key in ((split, loss), ("constant", f"baseline_{loss}"))
        if key in metrics
    }
    panels, labels = {loss: curves}, by_label(points[0].get(split, {}))
    for name in next(iter(labels.values())):
        if name in ("auc", "gauc") or "@" in name:
            panels[name] = {
                _as_text(label or split): [by_label(point[split])[label][name] for point in points]
                for label in labels
            }
    return panels
