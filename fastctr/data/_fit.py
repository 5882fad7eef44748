"""Fitting the features on the training rows."""

import dataclasses
from collections.abc import Mapping, Sequence

from ._arrow import in_threads
from ._features import KINDS, Features
from ._infer import infer
from ._kinds import BY_KIND, Bucketed, Cross, Feature, History, Multi, Sparse, Vector
from ._kinds.base import Column
from ._kinds.numeric import Scaled
from ._kinds.tokens import Tokens
from ._table import Counts, Table


def fit_features(table: Table, labels: Sequence[str], options: Features, mlp: bool) -> list[Feature]:
    if table._sparse:
        for key in (*KINDS, "sequence", "crosses"):
            if getattr(options, key):
                raise ValueError(
                    f"features: {key} names columns, and a {table.layout['format']} file has none"
                )
        return [Sparse.fit_table(table, options)]

    chosen = _chosen(table, labels, options)
    crosses = {"*".join(map(table._name, cross)): list(map(table._name, cross)) for cross in options.crosses}
    hashed = {key if key in crosses else table._name(key): size for key, size in options.hashed.items()}
    marks = options.multi if isinstance(options.multi, Mapping) else {}
    separators = {table._name(key): mark for key, mark in marks.items()}
    candidates = _candidates(table, labels, options, chosen)
    chosen |= dict.fromkeys(candidates, "sequence") | dict.fromkeys(candidates.values(), "categorical")
    for name in hashed.keys() - crosses.keys():
        if name in candidates:
            raise ValueError(f"features: {name!r} has the ids of {candidates[name]!r}, so hash that instead")
        if name in labels or chosen.setdefault(name, "categorical") not in ("categorical", "multi"):
            raise ValueError(f"features: {name!r} is hashed, so it must be categorical or multi")

    def fit(name: str) -> list[Feature]:
        kind = chosen.get(name, options.default)
        if name in labels or kind == "ignore":
            return []
        separator = separators.get(name, " " if name.endswith((":token_seq", ":float_seq")) else "|")
        column = Column(table, name, options, hashed.get(name), separator, mlp)
        if name in candidates:
            return [History.fit_to(column, candidates[name], infer_separator=name not in separators)]
        kinds = [kind] if kind else infer(column)
        column.twice = len(kinds) > 1
        return [BY_KIND[each].fit(column) for each in kinds]

    features = [feature for found in in_threads(fit, table.columns, len(table)) for feature in found]
    fitted = {feature.name: feature for feature in features}
    for owner, counts in _shared_vocabularies(features, table).values():
        owner.learn(counts, options.min_count)
    for name, columns in crosses.items():
        if any(
            column in labels or isinstance(fitted.get(column), History | Multi | Vector) for column in columns
        ):
            raise ValueError(f"features: the cross {name} must not take the label or a multi-valued column")
        numbers = [column for column in columns if isinstance(fitted.get(column), Scaled | Bucketed)]
        missing = [str(mark) for mark in options.missing]
        cross = Cross(name=name, columns=columns, numbers=numbers, missing=missing, buckets=hashed.get(name))
        cross.learn(cross.count(table), options.min_count)
        features.append(cross)
    if not any(feature.fields() for feature in features):  # every model needs a field
        return [dataclasses.replace(f, embedded=True) if isinstance(f, Vector) else f for f in features]
    return features


def grown_features(features: Sequence[Feature], table: Table, min_count: int) -> list[Feature]:
    shared = _shared_vocabularies(features, table)

    def grown(feature: Feature) -> Feature:
        if feature.name not in shared:
            return feature.grown(table, min_count)
        owner, counts = shared[feature.name]
        return owner.grown_by(counts, min_count)

    return in_threads(grown, features, len(table))


def _shared_vocabularies(features: Sequence[Feature], table: Table) -> dict[str, tuple[Tokens, Counts]]:
    """By name, the features whose vocabularies serve others too, and the tokens of all that they serve."""
    lent, shared = [feature.lent_tokens(table) for feature in features], {}
    for feature in features:
        parts = [each[feature.name] for each in lent if feature.name in each]
        if parts and isinstance(feature, Tokens) and not feature.buckets:
            shared[feature.name] = feature, Counts.merged([feature.count(table), *parts])
    return shared


def _candidates(
    table: Table, labels: Sequence[str], options: Features, chosen: Mapping[str, str]
) -> dict[str, str]:
    """The column of each sequence's candidate."""
    found = {table._name(key): table._name(candidate) for key, candidate in options.sequence.items()}
    for name, candidate in found.items():
        if name in labels or candidate in labels:
            raise ValueError(f"features: the label cannot be part of the sequence {name} = {candidate!r}")
        if chosen.get(name, "multi") != "multi":
            raise ValueError(f"features: {name!r} is listed under both {chosen[name]} and sequence")
        if (kind := "sequence" if candidate in found else chosen.get(candidate)) not in (None, "categorical"):
            raise ValueError(
                f"features: {name!r} is a sequence of {candidate!r}, which must then be categorical, "
                f"and is listed under {kind}"
            )
    return found


def _chosen(table: Table, labels: Sequence[str], options: Features) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for kind in KINDS:
        for name in map(table._name, getattr(options, kind)):
            if name in labels:
                raise ValueError(f"features: {name!r} is the label, so it cannot be listed under {kind}")
            if chosen.setdefault(name, kind) != kind:
                raise ValueError(f"features: {name!r} is listed under both {chosen[name]} and {kind}")
    return chosen
