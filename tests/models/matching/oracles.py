"""The papers' formulas as loops over Python floats. `w` is a `state_dict` of nested lists."""

import math


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def times(a, b):
    return [x * y for x, y in zip(a, b, strict=True)]


def affine(w, name, x):
    rows = w[f"{name}.weight"]
    return [dot(row, x) + b for row, b in zip(rows, w.get(f"{name}.bias", [0] * len(rows)), strict=True)]


def activate(w, norm, x):
    """Batch norm in eval mode, if there is one, and ReLU."""
    if f"{norm}.weight" in w:
        columns = zip(
            x, *(w[f"{norm}.{k}"] for k in ("running_mean", "running_var", "weight", "bias")), strict=True
        )
        x = [(v - mean) / math.sqrt(var + 1e-5) * scale + shift for v, mean, var, scale, shift in columns]
    return [max(v, 0) for v in x]


def tower(w, x):
    n = 0
    while f"mlp.layers.{n}.linear.weight" in w:
        x = activate(w, f"mlp.layers.{n}.norm", affine(w, f"mlp.layers.{n}.linear", x))
        n += 1
    return x


def head(w, x):
    return affine(w, "head", x)[0]


def vectors(w, user, item, prefix=""):
    return w[f"{prefix}user_embedding.weight"][user], w[f"{prefix}item_embedding.weight"][item]


def gmf(w, user, item, **_):
    return head(w, times(*vectors(w, user, item)))


def mlp(w, user, item, **_):
    p, q = vectors(w, user, item)
    return head(w, tower(w, p + q))


def neumf(w, user, item, share_embeddings=False, **_):
    p, q = vectors(w, user, item, "" if share_embeddings else "mlp_")
    return head(w, times(*vectors(w, user, item)) + tower(w, p + q))


def neighbourhood(w, side, node, hidden, pool=2):
    ids, table = w[f"{side}.lists"][node], w[f"{side}.embedding.weight"]
    stand_in = next((n for n in ids if n not in (hidden, -1)), -1)
    ids = [stand_in if n == hidden else n for n in ids]
    rows = [[0] * len(table[0]) if n == -1 else table[n] for n in ids]
    features = []
    for kernel, bias in zip(w[f"{side}.conv.weight"], w[f"{side}.conv.bias"], strict=True):
        width = len(kernel[0])
        line = [
            bias + sum(kernel[c][t] * rows[at + t][c] for c in range(len(kernel)) for t in range(width))
            for at in range(len(rows) - width + 1)
        ]
        features += [max(0, *line[n * pool : (n + 1) * pool]) for n in range(len(line) // pool)]
    return features


def nncf(w, user, item, training=False, hide_target=True, **_):
    hide = training and hide_target
    g_u = neighbourhood(w, "user_neighbours", user, item if hide else None)
    g_i = neighbourhood(w, "item_neighbours", item, user if hide else None)
    return head(w, tower(w, times(*vectors(w, user, item)) + g_u + g_i))


def oncf(w, user, item, **_):
    p, q = vectors(w, user, item)
    flat = [x * y for x in p for y in q]
    first = w | {"outer.weight": [[v for row in matrix for v in row] for matrix in w["outer.weight"]]}
    return head(w, tower(w, activate(w, "norm", affine(first, "outer", flat))))


def convncf(w, user, item, **_):
    p, q = vectors(w, user, item)
    maps, n = [[[x * y for y in q] for x in p]], 0
    while (side := len(maps[0])) > 1:
        taps = [(c, i, j) for c in range(len(maps)) for i in (0, 1) for j in (0, 1)]
        maps = [
            [
                [
                    max(0, bias + sum(kernel[c][i][j] * maps[c][y + i][x + j] for c, i, j in taps))
                    for x in range(0, side, 2)
                ]
                for y in range(0, side, 2)
            ]
            for kernel, bias in zip(w[f"convs.{n}.weight"], w[f"convs.{n}.bias"], strict=True)
        ]
        n += 1
    return head(w, [cell[0][0] for cell in maps])


def transrec(w, user, item, previous, distance="l2", **_):
    t_u, g_j = vectors(w, user, item)
    g_i, t = w["item_embedding.weight"][previous], w["translation"]
    gap = [g_i[d] + t[d] + t_u[d] - g_j[d] for d in range(len(t))]
    distances = {"l1": sum(map(abs, gap)), "l2": math.sqrt(dot(gap, gap)), "squared": dot(gap, gap)}
    return w["item_bias.weight"][item][0] - distances[distance]


def lrml(w, user, item, positive=None, share_relation=True, **_):
    p, q = vectors(w, user, item)
    key = times(*vectors(w, user, positive if share_relation and positive is not None else item))
    weights = [math.exp(dot(row, key)) for row in w["keys"]]
    r = [dot(weights, column) / sum(weights) for column in zip(*w["memory"], strict=True)]
    return -sum((p[d] + r[d] - q[d]) ** 2 for d in range(len(p)))


SCORES = {
    "GMF": gmf,
    "MLP": mlp,
    "NeuMF": neumf,
    "NNCF": nncf,
    "ONCF": oncf,
    "ConvNCF": convncf,
    "TransRec": transrec,
    "LRML": lrml,
}


def sigmoid(z):
    return 1 / (1 + math.exp(-z))


def loss(name, w, user, item, negatives, previous, l2, **options):
    """Of one sample."""
    good, *bad = (
        SCORES[name](w, user, n, previous=previous, positive=item, **options) for n in [item, *negatives]
    )
    if name == "LRML":
        terms = [max(0, options.get("margin", 0.2) - good + s) for s in bad]
    elif name in ("ONCF", "ConvNCF", "TransRec") or options.get("objective") == "bpr":
        terms = [-math.log(sigmoid(good - s)) for s in bad]
    else:
        terms = [-math.log(sigmoid(good))] + [-math.log(1 - sigmoid(s)) for s in bad]
    rows = [] if previous is None else [w["item_embedding.weight"][previous]]
    for key, table in w.items():
        if key.endswith("user_embedding.weight"):
            rows.append(table[user])
        elif key.endswith(("item_embedding.weight", "item_bias.weight")):
            rows += [table[n] for n in [item, *negatives]]
    return sum(terms) / len(terms) + l2 * sum(dot(row, row) for row in rows)
