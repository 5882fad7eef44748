"""Columns that alone give the label away, as one does that was written after the click."""

from collections.abc import Iterator

import numpy as np

from ....data import Encoded, Encoder

_ROWS, _FEWEST = 20_000, 100


def leaking_columns(encoder: Encoder, rows: Encoded, label: int, regression: bool) -> list[str]:
    """Judged on half of a sample of the rows, by the mean label that each id has in the other half."""
    if len(rows) < _FEWEST:
        return []
    sample = rows._take(
        np.sort(np.random.default_rng(0).choice(len(rows), min(len(rows), _ROWS), replace=False))
    )
    assert sample.labels is not None
    labels = sample.labels.view(len(sample.ids), -1)[:, label].double().numpy()
    learned, judged = labels[::2], labels[1::2]

    def guesses() -> Iterator[tuple[str, np.ndarray]]:
        names = [field.name for field in encoder.fields for _ in range(field.slots)]
        for name, ids in zip(names, sample.ids.T.numpy(), strict=True):
            places = np.unique(ids, return_inverse=True)[1]
            sums, counts = (np.bincount(places[::2], x, places.max() + 1) for x in (learned, None))
            yield name, np.where(counts, sums / counts.clip(min=1), learned.mean())[places[1::2]]
        dense = [feature.name for feature in encoder._features for _ in range(feature.num_dense())]
        for owners, numbers in ((names, sample.values), (dense, sample.dense)):
            if numbers is not None:
                yield from zip(owners, numbers[1::2].T.double().numpy(), strict=True)

    gives_away = _explains if regression else _separates
    return list(
        dict.fromkeys(name for name, guess in guesses() if np.ptp(guess) and gives_away(guess, judged))
    )


def _explains(guess: np.ndarray, labels: np.ndarray) -> bool:
    """By their values, or by their ranks, which a long tail does not sway."""
    ranks = [np.searchsorted(np.sort(x), x) for x in (guess, labels)]
    return bool(
        np.ptp(labels) and max(np.corrcoef(*pair)[0, 1] ** 2 for pair in ((guess, labels), ranks)) > 0.95
    )


def _separates(guess: np.ndarray, labels: np.ndarray) -> bool:
    """Whether the AUC is above 0.99, either way up."""
    clicks, others = guess[labels == 1], np.sort(guess[labels == 0])
    if min(len(clicks), len(others)) < 10:
        return False
    below = np.searchsorted(others, clicks, "left") + np.searchsorted(others, clicks, "right")
    return bool(abs(below.mean() / 2 / len(others) - 0.5) > 0.49)
