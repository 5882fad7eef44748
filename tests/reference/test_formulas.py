"""The references define the right answers, so each is held against its formula in loops over Python floats.

A formula has the name of its op, and takes one sample of each batched argument, as nested lists.
"""

import math
from itertools import accumulate, combinations, combinations_with_replacement, pairwise, product

import pytest
import torch

from fastctr import reference
from fastctr.reference._pairs import pair_indices
from tests.support.accuracy import assert_agree
from tests.support.case import draw
from tests.support.shapes import FEW, each_option


def dot(u, v):
    return sum(a * b for a, b in zip(u, v, strict=True))


def apply(matrix, v):
    return [dot(row, v) for row in matrix]


def combine(factors, vectors, dim):
    return [dot(factors, [v[d] for v in vectors]) for d in range(dim)]


def bi_interaction(x):
    return [sum(u[d] * v[d] for u, v in combinations(x, 2)) for d in range(len(x[0]))]


def pairwise_inner(x, diagonal):
    pairs = combinations_with_replacement(x, 2) if diagonal else combinations(x, 2)
    return [dot(u, v) for u, v in pairs]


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


def pairwise_bilinear(x, weight):
    def entry(w, m, n):
        if isinstance(w, float):
            return w * (m == n)
        return w[m] * (m == n) if isinstance(w[m], float) else w[m][n]

    return [
        sum(u[m] * entry(w, m, n) * v[n] for m, n in product(range(len(u)), repeat=2))
        for (u, v), w in zip(combinations(x, 2), weight, strict=True)
    ]


def factorized_inner(x, theta):
    return [sum(t[i] * t[j] * dot(x[i], x[j]) for i, j in product(range(len(x)), repeat=2)) for t in theta]


def field_aware_inner(table, ids, values, pairs, slots):
    values = values or [1] * len(ids)
    owned = [range(*ends) for ends in pairwise(accumulate(slots or [1] * len(ids), initial=0))]
    return [
        sum(
            values[s] * values[t] * dot(table[ids[s]][j], table[ids[t]][i])
            for s, t in product(owned[i], owned[j])
        )
        for i, j in (zip(*pairs, strict=True) if pairs else combinations(range(len(owned)), 2))
    ]


def pairwise_attention(x, weight, bias, projection, scale, return_weights):
    products = [[a * b for a, b in zip(u, v, strict=True)] for u, v in combinations(x, 2)]
    hidden = [[max(dot(w, p) + b, 0) for w, b in zip(weight, bias, strict=True)] for p in products]
    powers = [math.exp(dot(projection, units)) for units in hidden]
    weights = [power / sum(powers) for power in powers]
    scaled = [a * s for a, s in zip(weights, scale, strict=True)] if scale else weights
    pooled = combine(scaled, products, len(x[0]))
    return (pooled, weights) if return_weights else pooled


def cross(x, weights, biases):
    y = x
    for w, b in zip(weights, biases, strict=True):
        y = [x[n] * dot(y, w) + b[n] + y[n] for n in range(len(x))]
    return y


def graph_propagate(h, adjacency, w_out, w_in):
    sent = [apply(w, state) for w, state in zip(w_out, h, strict=True)]
    return [apply(w, combine(edges, sent, len(h[0]))) for w, edges in zip(w_in, adjacency, strict=True)]


def field_attention(qkv, scale):
    def head(q, keys, values):
        powers = [math.exp(dot(q, k) * (len(q) ** -0.5 if scale is None else scale)) for k in keys]
        return combine([power / sum(powers) for power in powers], values, len(q))

    queries, keys, values = zip(*qkv, strict=True)
    return [
        [y for h, q in enumerate(heads) for y in head(q, [k[h] for k in keys], [v[h] for v in values])]
        for heads in queries
    ]


def pairwise_product(x, weight):
    def left(p, i):
        if weight is None:
            return x[i]
        if weight and isinstance(weight[0][0], float):
            return combine(x[i], weight, len(x[i]))
        return combine(x[i], weight[i if len(weight) == len(x) - 1 else p], len(x[i]))

    pairs = enumerate(combinations(range(len(x)), 2))
    return [[a * b for a, b in zip(left(p, i), x[j], strict=True)] for p, (i, j) in pairs]


def target_projection(query, keys, weight, bias):
    def joined(key):
        both = list(zip(query, key, strict=True))
        return [*query, *key, *(q - k for q, k in both), *(q * k for q, k in both)]

    return [[dot(w, joined(key)) + (bias[h] if bias else 0) for h, w in enumerate(weight)] for key in keys]


@each_option(FEW | {"layers": (6, 4, 3)}, {"batch": 1, "fields": 1, "dim": 1})
def test_reference_is_its_formula(row, config):
    case = draw(row, config)
    samples = []
    for b in range(config["batch"]):
        lists = {name: (t[b] if name in case.batched else t).tolist() for name, t in case.inputs.items()}
        arguments = case.arguments(lists)
        if config.get("split"):  # table[j][id] to table[id][j]
            arguments["table"] = list(zip(*arguments["table"], strict=True))
        expected = globals()[row.name](**arguments)
        samples.append(expected if isinstance(expected, tuple) else (expected,))
    expected = [torch.tensor(result, dtype=torch.float64) for result in zip(*samples, strict=True)]
    found = case.bind(row.reference)(*case.leaves())
    # An empty list has no further axes.
    assert_agree([t if t.numel() else t.flatten(1) for t in found], expected)


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("fields", [0, 1, 2, 7, 40])
def test_pairs_are_in_the_order_of_triu_indices(fields, diagonal):
    found = torch.stack(pair_indices(fields, torch.device("cpu"), diagonal))
    assert torch.equal(found, torch.triu_indices(fields, fields, 0 if diagonal else 1))


def test_cin_refuses_an_unknown_activation():
    with pytest.raises(ValueError, match="got 'tanh'"):
        reference.cin(torch.zeros(1, 2, 3), [torch.zeros(4, 2, 2)], activation="tanh")
