"""Vectors as lists of Python numbers, for the oracles."""

import math


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def times(a, b):
    return [x * y for x, y in zip(a, b, strict=True)]


def plus(*vectors):
    return [sum(xs) for xs in zip(*vectors, strict=True)]


def scale(c, a):
    return [c * x for x in a]


def mix(weights, vectors):
    return plus(*(scale(c, a) for c, a in zip(weights, vectors, strict=True)))


def matvec(matrix, a):
    return [dot(row, a) for row in matrix]


def flat(vectors):
    return [x for a in vectors for x in a]


def relu(a):
    return [max(x, 0.0) for x in a]


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def softmax(a):
    powers = [math.exp(x - max(a)) for x in a]
    return scale(1 / sum(powers), powers)


def tanh(a):
    return [math.tanh(x) for x in a]


def layer_norm(a, weight, bias):
    centred = [x - sum(a) / len(a) for x in a]
    deviation = math.sqrt(dot(centred, centred) / len(a) + 1e-5)
    return plus(times(scale(1 / deviation, centred), weight), bias)
