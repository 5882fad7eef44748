"""The shapes that the generic tests run. An op's own edges are in its row of the catalog."""

import random

import pytest
import torch

from fastctr._catalog import CATALOG, at

ROWS = list(CATALOG.values())
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]

# Kernels take one route for a few samples and another for many. A size not named here is OTHER_SIZE.
FEW = {"batch": 3, "fields": 5, "dim": 4, "maps": 2, "layers": (6, 7), "rows": 11, "depth": 3, "heads": 2}
MANY = {
    "batch": 70,
    "fields": 9,
    "dim": 10,
    "maps": 7,
    "width": 19,
    "layers": (14, 9),
    "rows": 99,
    "depth": 5,
    "heads": 3,
}
OTHER_SIZE = 6


# For every op. Sizes lie on both sides of vectors and tiles (4, 8, 16, 32) and of blocks (64, 256).
EDGES = [
    at(0, 5, 4),
    at(1, 1, 1),
    at(1, 39, 16),
    at(2, 2, 2),
    at(7, 9, 9),
    at(8, 8, 8),
    at(9, 1, 17),
    at(63, 6, 1),
    at(65, 13, 1),
    at(17, 16, 16),
    at(33, 10, 10),
    at(131, 7, 4),
    at(37, 17, 15),
    at(5, 31, 31),
    at(9, 32, 32),
    at(10, 33, 33),
    at(3, 27, 128),
    at(4, 65, 24),
    at(2, 300, 3),
    at(3, 3, 257),
    at(521, 4, 3),
]

# Sums that lose digits unless they are taken in blocks. The batch is also past the y and z limits of a grid.
LONG_SUMS = [at(70_001, 3, 2)]


def _is_size(value):
    return type(value) in (int, tuple)


def configure(row, sizes=FEW, options=None):
    """The row's config at those of `sizes` that it has. The last options, by default, turn the most on.

    An op on flat features gets the fields side by side, unless `sizes` says how many features there are.
    """
    own = {key for config in (*row.configs, *row.options) for key in config}
    config = {key: FEW.get(key, OTHER_SIZE) for key, value in row.configs[0].items() if _is_size(value)}
    config |= row.options[-1] if options is None else options
    sizes = {"features": sizes.get("fields", FEW["fields"]) * sizes.get("dim", FEW["dim"])} | sizes
    return config | {key: value for key, value in sizes.items() if key in own}


_RANDOM_LIMITS = {
    "batch": [8, 90],
    "features": [40, 700],
    "rows": [12, 300],
    "depth": [3, 6],
    "heads": [2, 5],
}


def random_sizes(row, seed):
    rng = random.Random(f"{row.name} {seed}")

    def size(key, like):
        if isinstance(like, tuple):
            return (*(2 * rng.randint(1, 9) for _ in range(rng.randint(0, 2))), rng.randint(1, 18))
        return rng.randint(1, rng.choice(_RANDOM_LIMITS.get(key, [12, 40])))

    return {key: size(key, value) for key, value in row.configs[0].items() if _is_size(value)}


def param(row, config, *more, thorough=False):
    """A pytest parameter with a readable id, marked `large` by its work."""
    words = [f"{key}={value}".replace(" ", "") for key, value in config.items()]
    words += [str(value).removeprefix("torch.") for value in more]
    longest = max(value for value in config.values() if type(value) is int)
    large = row.flops(**config) > 3e7 or longest > 5000
    large |= row.name == "pairwise_bilinear" and config["fields"] > 64  # a GPU pads each pair to many samples
    large |= row.name == "cin" and config["fields"] > 256  # F x F terms, each over a whole padded tile
    marks = [pytest.mark.large] * large + [pytest.mark.thorough] * thorough
    return pytest.param(row, config, *more, id="-".join([row.name, *words]), marks=marks)


def each_op(*sizes):
    """Runs a test on `row, config` for every op, at each of `sizes`."""
    params = [param(row, configure(row, size)) for row in ROWS for size in sizes or [FEW]]
    return pytest.mark.parametrize(("row", "config"), params)


def each_option(*sizes):
    """Like `each_op`, for every one of the op's options."""
    configs = [(row, size, options) for row in ROWS for size in sizes or [FEW] for options in row.options]
    return pytest.mark.parametrize(("row", "config"), [param(c[0], configure(*c)) for c in configs])


def each_shape(shapes_of, dtypes=DTYPES):
    """Runs a test on `row, config, dtype`. float32 meets every option, and the other dtypes take turns.

    At each shape, all but one option in float32 and one of the other dtypes are marked `thorough`.
    """
    params, others = {}, [dtype for dtype in dtypes if dtype != torch.float32]
    for row in ROWS:
        for n, sizes in enumerate(shapes_of(row)):
            sampled = [torch.float32, others[(n + n // 3) % len(others)] if others else None]
            for turn, dtype in enumerate(dtypes, n):
                in_turn = row.options[turn % len(row.options)]
                for options in [in_turn, *(row.options if dtype == torch.float32 else [])]:
                    thorough = dtype not in sampled or options is not in_turn
                    entry = param(row, configure(row, sizes, options), dtype, thorough=thorough)
                    params.setdefault(entry.id, entry)
    return pytest.mark.parametrize(("row", "config", "dtype"), params.values())
