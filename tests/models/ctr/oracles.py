"""Each model's logit for one sample in eval mode, from its equations, in loops over Python numbers.

Nothing here comes from torch or fastctr. Vectors are lists, and weights are read from a state_dict by key.
"""

import math
from itertools import combinations, product

from .lists import dot, flat, layer_norm, matvec, mix, plus, relu, scale, sigmoid, softmax, tanh, times


class Oracle:
    def __init__(self, fields, options, state, ids, values, dense):
        self.options, self.state, self.dense = options, state, dense
        self.names, self.sizes = [f.name for f in fields], [f.size for f in fields]
        entries = iter(zip(ids, values, strict=True))
        self.entries = [[next(entries) for _ in range(f.slots)] for f in fields]  # (id, value) by field
        self.count, self.candidates = len(fields), [f.sequence_of for f in fields]
        self.pairs = list(combinations(range(self.count), 2))

    def start(self, i, shared=True):
        """Field i's first row. A sequence has its candidate's in a `shared` table."""
        if shared and self.candidates[i]:
            i = self.names.index(self.candidates[i])
        return sum(self.sizes[n] for n in range(i) if not (shared and self.candidates[n]))

    def lookup(self, table, i, shared=True):
        return plus(*(scale(value, table[self.start(i, shared) + id_]) for id_, value in self.entries[i]))

    def towards(self, key, i, j):
        """e_ij, from a table whose rows are [F,D] or [F*D]."""
        rows = [flat(row) if isinstance(row[0], list) else row for row in self.state[key]]
        size = self.options["embed_dim"]
        return self.lookup(rows, i)[j * size : (j + 1) * size]

    @property
    def e(self):
        return [self.lookup(self.state["embedding.weight"], i) for i in range(self.count)]

    @property
    def x(self):
        return flat(self.e) + self.dense

    @property
    def lin(self):
        weights = self.state["linear.table.weight"]
        return self.state["linear.bias"][0] + sum(
            self.lookup(weights, i, False)[0] for i in range(self.count)
        )

    @property
    def products(self):
        e = self.e
        return [times(e[i], e[j]) for i, j in self.pairs]

    def affine(self, name, x):
        y = matvec(self.state[f"{name}.weight"], x)
        return plus(y, self.state.get(f"{name}.bias", [0] * len(y)))

    def head(self, x, name="head"):
        (z,) = self.affine(name, x)
        return z

    def norm(self, name, x):
        if not self.options.get("batch_norm"):
            return x
        parts = (self.state[f"{name}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return [(v - m) / math.sqrt(var + 1e-5) * g + b for v, m, var, g, b in zip(x, *parts, strict=True)]

    def layer(self, name, x):
        return relu(self.norm(f"{name}.norm", self.affine(f"{name}.linear", x)))

    def mlp(self, x, start=0, name="mlp", sizes="hidden"):
        for n in range(start, len(self.options[sizes])):
            x = self.layer(f"{name}.layers.{n}", x)
        return x

    def plain_mlp(self, name, x, depth):
        """One that never has batch norm."""
        for n in range(depth):
            x = relu(self.affine(f"{name}.layers.{n}.linear", x))
        return x

    def attend(self, name, e):
        """The heads side by side, before the ReLU."""
        heads, size = self.options["num_heads"], self.options["head_dim"]
        out, divisor = [[] for _ in e], math.sqrt(size) if self.options.get("scaled", True) else 1
        for head in range(heads):
            starts = [(part * heads + head) * size for part in range(3)]
            q, k, v = ([matvec(self.state[f"{name}.qkv.weight"][s : s + size], x) for x in e] for s in starts)
            for i in range(self.count):
                out[i] += mix(softmax([dot(q[i], key) / divisor for key in k]), v)
        return out

    def LR(self):
        return self.lin

    def FM(self):
        return self.lin + sum(flat(self.products))

    def FFM(self):
        key = "inner.weight"
        return self.lin + sum(dot(self.towards(key, i, j), self.towards(key, j, i)) for i, j in self.pairs)

    def DNN(self):
        return self.head(self.mlp(self.x))

    def WideDeep(self):
        z, start = self.lin + self.DNN(), 0
        for cross in self.options.get("crosses", ()):
            members = [self.names.index(key) if isinstance(key, str) else key for key in cross]
            tuples, buckets = (
                list(product(*(range(self.sizes[i]) for i in members))),
                self.options["cross_buckets"],
            )
            for chosen in product(*(self.entries[i] for i in members)):
                ids, values = zip(*chosen, strict=True)
                hashed = 0
                for id_ in ids:
                    hashed = (hashed + id_) * 1583458089 % 2147483647
                place = tuples.index(ids) if len(tuples) <= buckets else hashed % buckets
                z += self.state["crosses.weight"][start + place][0] * math.prod(values)
            start += min(len(tuples), buckets)
        return z

    def DeepCrossing(self):
        x = flat(self.e)
        if self.options.get("embed_relu", True):
            x = relu(plus(x, flat(self.state["embed_bias"])))
        x += self.dense
        for n in range(len(self.options["hidden"])):
            x = relu(plus(x, self.affine(f"units.{n}.output", self.layer(f"units.{n}.mlp.layers.0", x))))
        return self.head(x)

    def signal(self, kind):
        e, name = self.e, f"products.{kind}"
        if kind == "factorized":
            return [dot(mix(theta, e), mix(theta, e)) for theta in self.state[f"{name}.theta"]]
        if kind == "outer":
            return [dot(plus(*e), matvec(w, plus(*e))) for w in self.state[f"{name}.weight"]]
        if kind == "inner":
            return self.affine(f"{name}.projection", [dot(e[i], e[j]) for i, j in self.pairs])
        apply = {"full": matvec, "diagonal": times, "scalar": scale}[self.options.get("kernel", "full")]
        kernels = zip(self.state[f"{name}.pairs.weight"], self.pairs, strict=True)
        return self.affine(f"{name}.projection", [dot(e[i], apply(k, e[j])) for k, (i, j) in kernels])

    def PNN(self):
        l_p = plus(*map(self.signal, self.options.get("product", "inner").split("+")))
        if self.options.get("combine") == "concat":
            return self.head(self.mlp(self.affine("linear_signal", self.x) + l_p))
        l_1 = relu(self.norm("mlp.layers.0.norm", plus(self.affine("mlp.layers.0.linear", self.x), l_p)))
        return self.head(self.mlp(l_1, start=1))

    def DeepFM(self):
        return self.FM() + self.DNN()

    def NFM(self):
        return self.lin + self.head(self.mlp(self.norm("norm", plus(*self.products)) + self.dense))

    def afm_parts(self):
        """Each pair's attention and contribution."""
        h = self.state["attention.projection"]
        a = softmax([dot(h, relu(self.affine("attention", v))) for v in self.products])
        return a, times(a, [self.head(v) for v in self.products])

    def AFM(self):
        return self.lin + sum(self.afm_parts()[1])

    def DCN(self):
        x = x_0 = self.x
        for n in range(self.options["cross_layers"]):
            x = plus(scale(dot(x, self.state["cross.weights"][n]), x_0), self.state["cross.biases"][n], x)
        return self.head(x + self.mlp(x_0))

    def XDeepFM(self):
        e, sizes, pooled = self.e, self.options["cin_sizes"], []
        previous = e
        for n, size in enumerate(sizes):
            maps = []
            for h in range(size):
                row = mix(flat(self.state[f"cin.weights.{n}"][h]), [times(a, b) for a in previous for b in e])
                if self.options.get("cin_bias"):
                    row = [v + self.state[f"cin.biases.{n}"][h] for v in row]
                maps.append(relu(row) if self.options.get("cin_activation") else row)
            previous = maps
            if self.options.get("cin_split_half") and n < len(sizes) - 1:
                previous, maps = maps[: size // 2], maps[size // 2 :]
            pooled += map(sum, maps)
        return self.lin + self.head(pooled, "cin_head") + self.DNN()

    def operation(self, kind, p, i, j):
        name = f"products.{kind}"
        key = f"{name}.weight" if kind == "inner" else f"{name}.embedding.weight"
        a, b = self.towards(key, i, j), self.towards(key, j, i)
        if kind == "inner":
            return dot(a, b)
        if kind == "outer":
            return dot(a, matvec(self.state[f"{name}.weight"][p], b))
        w, bias, u = (self.state[f"{name}.{part}"][p] for part in ("weight", "bias", "projection"))
        return dot(u, relu(plus(matvec(w, a + b), bias)))

    def ONN(self):
        pairs = self.pairs
        if items := self.options.get("item_fields"):
            users = self.options.get("user_fields", [name for name in self.names if name not in items])
            pairs = sorted(sorted(map(self.names.index, pair)) for pair in product(users, items))
        x = flat(self.e)
        for kind in self.options.get("operation", "inner").split("+"):
            x += [self.operation(kind, p, i, j) for p, (i, j) in enumerate(pairs)]
        x = self.norm("norm", x + self.dense)
        for n in range(len(self.options["hidden"])):
            x = self.norm(f"mlp.layers.{n}.norm", relu(self.affine(f"mlp.layers.{n}.linear", x)))
        return self.head(x)

    def gru(self, m, h):
        a = plus(matvec(self.state["gru.weight_ih"], m), self.state["gru.bias_ih"])
        b = plus(matvec(self.state["gru.weight_hh"], h), self.state["gru.bias_hh"])
        d, out = len(h), []
        for n in range(d):
            reset, keep = sigmoid(a[n] + b[n]), sigmoid(a[d + n] + b[d + n])
            out.append((1 - keep) * math.tanh(a[2 * d + n] + reset * b[2 * d + n]) + keep * h[n])
        return out

    def fignn_parts(self):
        """The graph, and each field's weight and score."""
        first, nodes, graph = self.e, range(self.count), []
        if self.options.get("self_attention", True):
            first = [relu(h) for h in self.attend("attention", first)]
        for i in nodes:
            scores = [dot(flat(self.state["edge.weight"]), first[i] + first[j]) for j in nodes if j != i]
            graph.append(softmax([s if s > 0 else 0.01 * s for s in scores]))
            graph[i].insert(i, 0.0)
        h, update = first, self.gru if self.options.get("gru", True) else plus
        for step in range(self.options.get("steps", 2)):
            n = 0 if self.options.get("share_steps", True) else step
            w_in, w_out, bias = (self.state[f"messages.{n}.{part}"] for part in ("w_in", "w_out", "bias"))
            sent = [matvec(w_out[j], h[j]) for j in nodes]
            m = [plus(matvec(w_in[i], mix(graph[i], sent)), bias) for i in nodes]
            h = [plus(update(m[i], h[i]), first[i]) for i in nodes]
        return graph, [sigmoid(self.head(x, "gate")) for x in h], [self.head(x) for x in h]

    def FiGNN(self):
        return dot(*self.fignn_parts()[1:])

    def AutoInt(self):
        e = self.e
        for n in range(self.options["attention_layers"]):
            heads = self.attend(f"attention.{n}", e)
            e = [
                relu(plus(heads[i], self.affine(f"attention.{n}.residual", e[i]))) for i in range(self.count)
            ]
        return self.head(flat(e)) + (
            self.head(self.mlp(self.x), "mlp_head") if "hidden" in self.options else 0
        )

    def cross_term(self, name, x):
        rank, experts = self.options.get("rank"), self.options.get("experts")
        if rank is None:
            return self.affine(name, x)
        if experts is None:
            return self.affine(f"{name}.up", self.affine(f"{name}.down", x))
        results = []
        for expert in range(experts):
            own = slice(expert * rank, (expert + 1) * rank)
            h = tanh(matvec(self.state[f"{name}.down.weight"][own], x))
            h = tanh(matvec(self.state[f"{name}.core"][expert], h))
            u = [row[own] for row in self.state[f"{name}.up.weight"]]
            results.append(plus(matvec(u, h), self.state[f"{name}.up.bias"]))
        return mix(softmax(self.affine("gate", x)), results)

    def DCNv2(self):
        x = x_0 = self.x
        for n in range(self.options["cross_layers"]):
            x = plus(x, times(x_0, self.cross_term(f"cross.{n}", x)))
        return self.head(self.mlp(x) if self.options.get("structure") == "stacked" else x + self.mlp(x_0))

    def DLRM(self):
        if not self.dense:
            return self.head(self.mlp([sum(v) for v in self.products]))
        d = self.plain_mlp("bottom", self.dense, len(self.options["bottom_hidden"]) + 1)
        return self.head(self.mlp(d + [dot(a, b) for a, b in combinations([d, *self.e], 2)]))

    def FwFM(self):
        apply = {"full": matvec, "diagonal": times, "scalar": scale}[self.options.get("kernel", "scalar")]
        e, kernels = self.e, zip(self.state["interaction.weight"], self.pairs, strict=True)
        return self.lin + sum(dot(e[i], apply(k, e[j])) for k, (i, j) in kernels)

    def bilinear(self, name, e):
        weight, kernel, out = self.state[f"{name}.weight"], self.options.get("kernel", "pair"), []
        for p, (i, j) in enumerate(self.pairs):
            w = weight if kernel == "shared" else weight[p if kernel == "pair" else i]
            out += times(mix(e[i], w), e[j])
        return out

    def FiBiNET(self):
        e = self.e
        a = relu(self.affine("excite", relu(self.affine("squeeze", [sum(v) / len(v) for v in e]))))
        weighted = [scale(a[i], e[i]) for i in range(self.count)]
        x = self.bilinear("product", e) + self.bilinear("weighted_product", weighted) + self.dense
        return self.lin + self.head(self.mlp(x))

    def mask_block(self, n, h):
        name = f"blocks.{n}"
        mask = self.affine(f"{name}.mask", self.plain_mlp(f"{name}.mask_mlp", self.x, 1))
        y = self.affine(f"{name}.linear", times(mask, h))
        return relu(layer_norm(y, self.state[f"{name}.norm.weight"], self.state[f"{name}.norm.bias"]))

    def MaskNet(self):
        e, blocks = self.e, range(len(self.options["blocks"]))
        if self.options.get("embed_norm", True):
            e = list(map(layer_norm, e, self.state["norm.weight"], self.state["norm.bias"]))
        h = flat(e) + self.dense
        if self.options.get("structure") != "serial":
            return self.head(self.mlp(flat(self.mask_block(n, h) for n in blocks)))
        for n in blocks:
            h = self.mask_block(n, h)
        return self.head(self.mlp(h))

    def final_block(self, name, x, sizes):
        for n in range(len(self.options[sizes])):
            y = self.affine(f"{name}.layers.{n}.linear.factors", x)
            p, q = y[: len(y) // 2], y[len(y) // 2 :]
            y = plus(p, times(p, q)) if self.options.get("combine") == "add" else p + times(p, q)
            x = relu(self.norm(f"{name}.layers.{n}.norm", y))
        return self.head(x, f"{name}.head")

    def final_net_parts(self):
        """Each block's logit."""
        e, gated = self.e, []
        if self.options.get("field_gate", True):
            for own, row, c in zip(e, self.state["gate.weight"], self.state["gate.bias"], strict=True):
                gated += times(own, [v + c for v in mix(row, e)])
        parts = [self.final_block("block", flat(e) + gated + self.dense, "hidden")]
        if self.options["second_hidden"]:
            parts.append(self.final_block("second_block", self.x, "second_hidden"))
        return parts

    def FinalNet(self):
        parts = self.final_net_parts()
        return sum(parts) / len(parts)

    def stream(self, prefix):
        gate, c, start = f"{prefix}gate", [], 0
        for key in self.options.get(f"{prefix}context", ()):
            i, table = (
                self.names.index(key) if isinstance(key, str) else key,
                self.state[f"{gate}.table.weight"],
            )
            c += plus(*(scale(value, table[start + id_]) for id_, value in self.entries[i]))
            start += self.sizes[i]
        if c:
            g = self.affine(
                f"{gate}.output", self.plain_mlp(f"{gate}.mlp", c, len(self.options["gate_hidden"]))
            )
        else:
            g = self.state[f"{gate}.bias"]
        x = times([2 * sigmoid(v) for v in g], self.x)
        return self.mlp(x, name=f"{prefix}mlp", sizes=f"{prefix}hidden")

    def FinalMLP(self):
        first, second = self.stream(""), self.stream("second_")
        z = self.head(first) + self.head(second, "second_head")
        for h, w in enumerate(self.state["fusion"]):
            m, n = len(w), len(w[0])
            z += dot(first[h * m : (h + 1) * m], matvec(w, second[h * n : (h + 1) * n]))
        return z

    def attention_score(self, name, query, key):
        x = query + key + plus(query, scale(-1, key)) + times(query, key)
        for n in range(len(self.options["attention_hidden"])):
            x = self.affine(f"{name}.layers.{n - 1}" if n else name, x)
            if self.options.get("attention_activation") == "sigmoid":
                x = [sigmoid(v) for v in x]
                continue
            parts = ("running_mean", "running_var", "alpha")
            mean, var, alpha = (self.state[f"{name}.dice.{n}.{part}"] for part in parts)
            p = [sigmoid((v - m) / math.sqrt(s + 1e-8)) for v, m, s in zip(x, mean, var, strict=True)]
            x = times(x, [kept + a * (1 - kept) for kept, a in zip(p, alpha, strict=True)])
        return self.head(x, f"{name}.head")

    def DIN(self):
        e, table, interests = self.e, self.state["embedding.weight"], []
        for n, i in enumerate(i for i in range(self.count) if self.candidates[i]):
            query = e[self.names.index(self.candidates[i])]
            keys = [table[self.start(i) + id_] for id_, value in self.entries[i] if value]
            scores = [self.attention_score(f"attention.{n}", query, key) for key in keys]
            weights = softmax(scores) if keys and self.options.get("attention_softmax") else scores
            interests += mix(weights, keys) if keys else scale(0, query)
        others = [e[i] for i in range(self.count) if not self.candidates[i]]
        return self.head(self.mlp(flat(others) + interests + self.dense))

    def MMoE(self):
        count, gates = self.options["num_experts"], self.affine("gates", self.x)
        experts, logits = [self.mlp(self.x, name=f"experts.{n}") for n in range(count)], []
        for t in range(self.options["num_labels"]):
            mixed = mix(softmax(gates[t * count : (t + 1) * count]), experts)
            logits.append(self.head(self.mlp(mixed, name=f"towers.{t}", sizes="tower_hidden"), f"heads.{t}"))
        return tuple(logits)

    def ESMM(self):
        click, given_click = (self.head(self.mlp(self.x, name=f"towers.{t}"), f"heads.{t}") for t in (0, 1))
        both = sigmoid(click) * sigmoid(given_click)
        return click, math.log(both / (1 - both))
