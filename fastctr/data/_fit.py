"""Fitting the features on the training rows."""

import dataclasses
from collections.abc import Mapping

from ._arrow import in_threads
from ._features import KINDS, Features
from ._infer import infer
from ._kinds import BY_KIND, Bucketed, Cross, Feature, Multi, Sparse, Vector
from ._kinds.base import Column
from ._kinds.numeric import Scaled
from ._table import Table


def fit_features(table: Table, label: str, options: Features, mlp: bool) -> list[Feature]:
    if table._sparse:
        for key in (*KINDS, "crosses"):
            if getattr(options, key):
                raise ValueError(
                    f"features: {key} names columns, and a {table.layout['format']} file has none"
                )
        return [Sparse.fit_table(table, options)]

    chosen = _chosen(table, label, options)
    crosses = {"*".join(map(table._name, cross)): list(map(table._name, cross)) for cross in options.crosses}
    hashed = {key if key in crosses else table._name(key): size for key, size in options.hashed.items()}
    marks = options.multi if isinstance(options.multi, Mapping) else {}
    separators = {table._name(key): mark for key, mark in marks.items()}
    for name in hashed.keys() - crosses.keys():
        if name == label or chosen.setdefault(name, "categorical") not in ("categorical", "multi"):
            raise ValueError(f"features: {name!r} is hashed, so it must be categorical or multi")

    def fit(name: str) -> list[Feature]:
        kind = chosen.get(name, options.default)
        if name == label or kind == "ignore":
            return []
        separator = separators.get(name, " " if name.endswith((":token_seq", ":float_seq")) else "|")
        column = Column(table, name, options, hashed.get(name), separator, mlp)
        kinds = [kind] if kind else infer(column)
        column.twice = len(kinds) > 1
        return [BY_KIND[each].fit(column) for each in kinds]

    features = [feature for found in in_threads(fit, table.columns, len(table)) for feature in found]
    fitted = {feature.name: feature for feature in features}
    for name, columns in crosses.items():
        if label in columns or any(isinstance(fitted.get(column), Multi | Vector) for column in columns):
            raise ValueError(f"features: the cross {name} must not take the label or a multi-valued column")
        numbers = [column for column in columns if isinstance(fitted.get(column), Scaled | Bucketed)]
        missing = [str(mark) for mark in options.missing]
        cross = Cross(name=name, columns=columns, numbers=numbers, missing=missing, buckets=hashed.get(name))
        cross.learn(cross.count(table), options.min_count)
        features.append(cross)
    if not any(feature.fields() for feature in features):  # every model needs a field
        return [dataclasses.replace(f, embedded=True) if isinstance(f, Vector) else f for f in features]
    return features


def _chosen(table: Table, label: str, options: Features) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for kind in KINDS:
        for name in map(table._name, getattr(options, kind)):
            if name == label:
                raise ValueError(f"features: {name!r} is the label, so it cannot be listed under {kind}")
            if chosen.setdefault(name, kind) != kind:
                raise ValueError(f"features: {name!r} is listed under both {chosen[name]} and {kind}")
    return chosen
