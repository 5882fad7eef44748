"""The references define the right answers, so each is held against its formula in loops over Python floats.

A formula takes one sample of each batched argument, as nested lists.
"""

from itertools import combinations, combinations_with_replacement, product

import pytest
import torch

from fastctr import reference
from fastctr.reference._pairs import pair_indices
from tests.support.accuracy import assert_agree
from tests.support.case import draw
from tests.support.shapes import FEW, each_option


def bi_interaction(x):
    return [sum(u[d] * v[d] for u, v in combinations(x, 2)) for d in range(len(x[0]))]


def pairwise_inner(x, diagonal):
    pairs = combinations_with_replacement(x, 2) if diagonal else combinations(x, 2)
    return [sum(a * b for a, b in zip(u, v, strict=True)) for u, v in pairs]


def outer_projection(x, weight):
    s = [sum(column) for column in zip(*x, strict=True)]
    return [sum(s[i] * w[i][j] * s[j] for i, j in product(range(len(s)), repeat=2)) for w in weight]


def cin_layer(hidden, x, weight, bias):
    terms = list(product(range(len(hidden)), range(len(x))))
    return [
        [
            sum(w[k][f] * hidden[k][d] * x[f][d] for k, f in terms) + (bias[h] if bias else 0)
            for d in range(len(x[0]))
        ]
        for h, w in enumerate(weight)
    ]


def cin(x, weights, biases, activation, split_half):
    hidden, pooled = x, []
    for layer, weight in enumerate(weights):
        maps = cin_layer(hidden, x, weight, biases and biases[layer])
        if activation == "relu":
            maps = [[max(value, 0) for value in row] for row in maps]
        hidden = maps
        if split_half and layer + 1 < len(weights):
            hidden, maps = maps[: len(maps) // 2], maps[len(maps) // 2 :]
        pooled += [sum(row) for row in maps]
    return pooled


FORMULAS = {f.__name__: f for f in (bi_interaction, pairwise_inner, outer_projection, cin_layer, cin)}


@each_option(FEW | {"layers": (6, 4, 3)}, {"batch": 1, "fields": 1, "dim": 1})
def test_reference_is_its_formula(row, config):
    case = draw(row, config)
    samples = []
    for b in range(config["batch"]):
        lists = {name: (t[b] if name in case.batched else t).tolist() for name, t in case.inputs.items()}
        expected = FORMULAS[row.name](**case.arguments(lists))
        samples.append(expected if isinstance(expected, tuple) else (expected,))
    expected = [torch.tensor(result, dtype=torch.float64) for result in zip(*samples, strict=True)]
    assert_agree(case.bind(row.reference)(*case.leaves()), expected)


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("fields", [0, 1, 2, 7, 40])
def test_pairs_are_in_the_order_of_triu_indices(fields, diagonal):
    found = torch.stack(pair_indices(fields, torch.device("cpu"), diagonal))
    assert torch.equal(found, torch.triu_indices(fields, fields, 0 if diagonal else 1))


def test_cin_refuses_an_unknown_activation():
    with pytest.raises(ValueError, match="got 'tanh'"):
        reference.cin(torch.zeros(1, 2, 3), [torch.zeros(4, 2, 2)], activation="tanh")
