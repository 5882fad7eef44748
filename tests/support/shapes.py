"""The shapes that the generic tests run. A new op needs nothing here but, if it has any, its own edges."""

import random

import pytest
import torch

from fastctr.bench._table import TABLE

ROWS = list(TABLE.values())
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]

# Kernels take one route for a few samples and another for many. A size not named here is OTHER_SIZE.
FEW = {"batch": 3, "fields": 5, "dim": 4, "maps": 2, "layers": (6, 7), "rows": 11, "depth": 3}
MANY = {
    "batch": 70,
    "fields": 9,
    "dim": 10,
    "maps": 7,
    "width": 19,
    "layers": (14, 9),
    "rows": 99,
    "depth": 5,
}
OTHER_SIZE = 6


def _at(batch, fields, dim, **more):
    return {"batch": batch, "fields": fields, "dim": dim, **more}


# For every op. Sizes lie on both sides of vectors and tiles (4, 8, 16, 32) and of blocks (64, 256).
EDGES = [
    _at(0, 5, 4),
    _at(1, 1, 1),
    _at(1, 39, 16),
    _at(2, 2, 2),
    _at(7, 9, 9),
    _at(8, 8, 8),
    _at(9, 1, 17),
    _at(63, 6, 1),
    _at(65, 13, 1),
    _at(17, 16, 16),
    _at(33, 10, 10),
    _at(131, 7, 4),
    _at(37, 17, 15),
    _at(5, 31, 31),
    _at(9, 32, 32),
    _at(10, 33, 33),
    _at(3, 27, 128),
    _at(4, 65, 24),
    _at(2, 300, 3),
    _at(3, 3, 257),
    _at(521, 4, 3),
]

OWN_EDGES = {
    "bi_interaction": [_at(3, 0, 4), _at(3, 4, 0), _at(2, 300, 257)],
    "pairwise_inner": [
        _at(3, 0, 4),
        _at(3, 4, 0),
        _at(9, 300, 33),
        _at(19, 39, 16),
        _at(9, 48, 64),
        _at(6, 64, 18),
        _at(5, 49, 6),
        _at(9, 17, 12),
    ],
    "outer_projection": [
        _at(3, 0, 4),
        _at(70, 3, 5, width=1),
        _at(5, 3, 24, width=259),
        _at(70, 3, 8, width=259),
        _at(260, 5, 16, width=128),
        _at(65, 2, 64, width=33),
    ],
    "cin_layer": [
        _at(3, 4, 0),
        _at(20, 4, 5, maps=1, width=1),
        _at(2, 7, 5, maps=41, width=259),
        _at(9, 3, 8, maps=259, width=13),
        _at(9, 5, 8, maps=3, width=259),
        _at(35, 9, 16, maps=32, width=32),
        _at(9, 5, 8, maps=11, width=50),
        _at(9, 5, 16, maps=11, width=100),
        _at(93, 2, 17, maps=3, width=259),  # several chunks of columns on a small GPU
        _at(18, 39, 16, maps=128, width=128),
    ],
    "cin": [
        _at(20, 4, 5, layers=(1,)),
        _at(3, 4, 5, layers=(2, 2, 2, 1)),
        _at(35, 10, 10, layers=(16, 18, 16)),
        _at(70, 9, 8, layers=(34, 13)),
        _at(261, 24, 2, layers=(24, 5)),
        _at(77, 63, 2, layers=(2,), activation=None),  # several chunks of pooled samples on a small GPU
        _at(9, 3, 8, layers=(260, 259), activation=None),
        _at(18, 39, 16, layers=(128, 128), activation=None),
        _at(
            131, 17, 18, layers=(20, 130), activation=None
        ),  # a GPU's sheets: ragged in k, f, D, maps and samples
        _at(70, 19, 6, layers=(33,), activation=None),
        _at(5, 6, 44, layers=(42, 6)),  # a GPU's tiles of columns cut the samples
    ],
    "pairwise_bilinear": [
        _at(3, 0, 4),
        _at(3, 4, 0),
        _at(15, 5, 7),
        _at(16, 3, 64),
        _at(70, 39, 16),
        _at(261, 11, 18, kernel="full"),
        _at(35, 19, 8, kernel="full"),
    ],
    "factorized_inner": [
        _at(3, 0, 4),
        _at(3, 4, 0),
        _at(3, 4, 5, width=0),
        _at(70, 3, 5, width=1),
        _at(20, 5, 7, width=49),
        _at(9, 3, 8, width=259),
        _at(35, 39, 16, width=128),
        _at(61, 57, 10, width=50),
        _at(749, 7, 11, width=41),  # cuBLAS, in two chunks on a small GPU
        _at(11, 20, 36, width=131),
        _at(9, 50, 17, width=130),  # two tiles each of fields, columns and heads on a GPU
    ],
    "field_aware_inner": [
        _at(20, 4, 5, rows=1),
        _at(257, 2, 4, rows=2),  # a row's run of lookups crosses a block
        _at(33, 5, 3, rows=4000),  # most rows are never looked up
        _at(19, 39, 4, rows=390),
        _at(9, 10, 8, rows=30),
    ],
    "pairwise_attention": [
        _at(3, 0, 4),
        _at(20, 6, 5, width=1),
        _at(5, 20, 8, width=17),  # 190 pairs, and then 210: on both sides of a slab
        _at(5, 21, 8, width=32),
        _at(3, 5, 6, width=259),
        _at(9, 39, 16, width=16),
        _at(3, 12, 64, width=64),
        _at(53, 9, 6, width=3),  # a GPU's warps take several samples each
        _at(5, 33, 22, width=19),
        _at(67, 14, 7, width=5),  # samples in the CPU's lanes, with ragged tiles and slabs
    ],
    "cross": [
        {"batch": 3, "features": 0},
        {"batch": 6, "features": 31, "depth": 1},
        {"batch": 24, "features": 33, "depth": 4},
        {"batch": 25, "features": 255, "depth": 5},
        {"batch": 49, "features": 624, "depth": 4},
        {"batch": 13, "features": 19, "depth": 9},
        {"batch": 5, "features": 4099, "depth": 2},
        {"batch": 27, "features": 4100, "depth": 5},  # CUDA's sums outgrow shared memory
    ],
    "graph_propagate": [
        _at(3, 0, 4),
        _at(3, 4, 0),
        _at(12, 5, 7),
        _at(13, 3, 64),
        _at(131, 3, 105),  # large weights, and two blocks of samples on the CPU
        _at(137, 2, 128),
        _at(37, 39, 16),
        _at(19, 23, 40),
        _at(17, 57, 10),
        _at(391, 12, 16),  # two chunks of samples on a small GPU
    ],
}

# Sums that lose digits unless they are taken in blocks. The batch is also past the y and z limits of a grid.
LONG_SUMS = [_at(70_001, 3, 2)]
OWN_LONG_SUMS = {
    "bi_interaction": [_at(4, 20_000, 8)],
    "pairwise_inner": [_at(2, 6, 40_000)],
    "outer_projection": [_at(8, 20_000, 4), _at(40, 2, 3, width=20_000)],
    "cin_layer": [_at(1, 3, 40_000), _at(9, 150, 8, maps=150), _at(9, 3, 8, width=20_000)],
    "cin": [_at(2, 3, 40_000)],
    "pairwise_bilinear": [_at(b, 3, 20_000, kernel=k) for b in (4, 17) for k in ("scalar", "diagonal")],
    "factorized_inner": [_at(4, 20_000, 4), _at(4, 3, 40_000), _at(9, 3, 4, width=20_000)],
    "field_aware_inner": [_at(4, 4, 40_000, rows=8)],
    "pairwise_attention": [_at(4, 400, 4), _at(4, 4, 20_000), _at(4, 4, 4, width=20_000)],
    "cross": [{"batch": 9, "features": 70_000}],
    "graph_propagate": [_at(1, 2000, 2)],
}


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


_RANDOM_LIMITS = {"batch": [8, 90], "features": [40, 700], "rows": [12, 300], "depth": [3, 6]}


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
