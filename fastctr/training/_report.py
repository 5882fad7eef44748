"""What a run shows: lines, a progress bar and the learning curves."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._files import replacing
from ._task import Metrics


def spelled(metrics: Metrics) -> str:
    return " ".join(f"{name} {'undefined' if x is None else f'{x:.4f}'}" for name, x in metrics.items())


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
    """The training loss and each validation metric by epoch, or the metrics along an online pass."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    online = "online" in results
    axis, split, history = ("rows", "online", "online_history") if online else ("epoch", "valid", "history")
    points = results[history]
    curves = {} if online else {"training loss": [point["loss"] for point in points]}
    for name in points[0].get(split, ()):
        curves[f"{split} {name}"] = [point[split][name] for point in points]

    figure = Figure(figsize=(3.2 * len(curves), 3))
    figure.subplots_adjust(0.2 / len(curves), 0.16, 1 - 0.05 / len(curves), 0.8, wspace=0.3)
    for axes, (title, values) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
    ):
        axes.plot([point[axis] for point in points], values, marker=".")
        axes.set(title=title if any(x is not None for x in values) else f"{title}: undefined", xlabel=axis)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        if not online:
            axes.axvline(results["best_epoch"], color="grey", linestyle=":")
    figure.suptitle(results["model"] + ("" if online else f", kept at epoch {results['best_epoch']}"))
    with replacing(path) as partial:
        figure.savefig(partial, format="png")
