"""The metrics of one label, or of each of several, as the loop and the reports read them."""

from .types import Metrics


def by_label(metrics: Metrics) -> dict[str, Metrics]:
    """Those of a lone label are under ""."""
    return metrics if any(isinstance(each, dict) for each in metrics.values()) else {"": metrics}


def flattened(metrics: Metrics) -> Metrics:
    """Of several labels, "buy.auc" is one's own, and "auc" the mean over those for which it is defined."""
    if (labels := by_label(metrics)) is not metrics:
        return metrics
    found = {f"{label}.{name}": x for label, own in labels.items() for name, x in own.items()}
    for name in next(iter(labels.values())):
        defined = [own[name] for own in labels.values() if own[name] is not None]
        found[name] = sum(defined) / len(defined) if defined else None
    return found


def baseline_of(name: str) -> str:
    """The key in `flattened` metrics of what a constant gets for that one."""
    label, dot, metric = name.rpartition(".")
    return f"{label}{dot}baseline_{metric}"
