"""Buckets that hold about as many training rows each."""

import numpy as np

_ROWS = 150  # in a bucket, if there are too few for 32 buckets


def quantile_edges(x: np.ndarray, counts: np.ndarray) -> list[float]:
    """The least number of each bucket but the first. `x` has NaN for missing, and `counts` its rows."""
    values, places = np.unique(x[~np.isnan(x)], return_inverse=True)
    if len(values) < 2:
        return []
    counts = np.bincount(places, counts[~np.isnan(x)])
    buckets = int(np.clip(counts.sum() // _ROWS, 4, 32))
    # A common value gets a bucket to itself, and leaves the other buckets to the other values.
    common = np.flatnonzero(counts >= counts.sum() / buckets)
    counts[common] = 0
    rest = counts.sum()
    buckets = max(min(buckets - len(common), int(rest // _ROWS)), 2 if len(common) else buckets)
    # Each end is cut finer, since the rare extremes often behave unlike the rest.
    ends = [share for share in (1 / 4 / buckets, 1 / 16 / buckets) if share * rest >= _ROWS / 2]
    shares = np.array([*np.arange(1, buckets) / buckets, *ends, *(1 - share for share in ends)])
    cuts = np.unique([*np.searchsorted(counts.cumsum(), shares * rest) + 1, *common, *common + 1])
    return values[cuts[(cuts > 0) & (cuts < len(values))]].tolist()


class Quantiles:
    """The id `first` for NaN, and then one for each bucket: len(edges) + 2 in all."""

    def __init__(self, edges: list[float], first: int) -> None:
        self._edges = np.array([*edges, np.nan])  # NaN sorts last
        self._ids = np.array([*range(first + 1, first + len(edges) + 2), first], np.int32)

    def ids(self, x: np.ndarray) -> np.ndarray:
        return self._ids[self._edges.searchsorted(x, "right")]
