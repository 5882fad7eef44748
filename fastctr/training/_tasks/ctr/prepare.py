"""From a job's sources to the encoded rows that a CTR model trains on."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np

from ...._validation import suggestion
from ....data import Encoded, Encoder, Features, Table, read
from ....data._label import label_columns
from ....data._roles import sample_weights, time_ranks
from ....models._field import row_counts
from ..._classes import is_built_in, options_of, takes_dense, takes_num_labels
from ..._engine.config import Config
from ..._engine.task import Job
from ..._engine.types import Say
from ..._store.files import write_json
from . import warm_start
from .leaks import leaking_columns
from .saved import Blueprint
from .scoring import unknown_values
from .target import Targets
from .truth import Truth, if_present, require_nested

PLAN, ORDER = "plan.json", "order.npy"
_log = logging.getLogger("fastctr")


def prepare(job: Job, folder: Path, say: Say) -> None:
    """Writes the `Blueprint`, a PLAN, a folder for each split, and for an online pass by time, its ORDER."""
    data, earlier = job.config.data, job.earlier
    before = None if earlier is None else Blueprint.load(earlier.root, data.regression)
    tables = _splits(job, before)
    weight, group = (None if key is None else tables["train"]._name(key) for key in (data.weight, data.group))
    encoder = (
        _fitted(job, tables["train"], weight) if before is None else _grown(job, tables["train"], before, say)
    )
    say(encoder._describe(weight))
    _check_monitor(job.config.training.monitor, encoder.labels)

    # A user's class may depend on the number of slots, so it always gets those that it will be served with.
    sized = encoder.sized_for(*tables.values()) if is_built_in(job.model) else encoder
    truths = _truths(job, tables, encoder, weight, group, say)
    for split, table in tables.items():
        require_nested(job.model, table, truths[split], encoder.labels)
    for split, table in tables.items():
        encoded = sized.encode(table, folder / split)
        truths[split].save(folder / split)
        say("; ".join(filter(None, [f"{split}: {len(encoded):,} rows", unknown_values(encoded.unknown)])))
    if data.time is not None and job.config.training.online:
        np.save(folder / ORDER, _times(tables["train"], job.config).argsort(kind="stable"))
    _check_labels(sized, Encoded.open(folder / "train"), truths["train"], data.regression)

    targets = Targets.of(encoder.labels, truths["train"].before_sampling(data.negative_rate), data.regression)
    starts_trained = earlier is not None and warm_start.has_learned(earlier)
    if before is not None and starts_trained:
        targets = before.targets.with_means_of(targets)
    elif earlier is not None:
        say(f"the model in {earlier.folder} is a constant, so the weights start afresh")
    Blueprint(_options(job, encoder), encoder, targets, weight, group).save(folder)
    slots = [field.slots for field in sized.fields]
    plan = {"slots": slots, "with_unknown": sized._vocabulary_slots(), "starts_trained": starts_trained}
    write_json(folder / PLAN, plan)


def _splits(job: Job, earlier: Blueprint | None) -> dict[str, Table]:
    """The splits that have rows."""
    data, given = job.config.data, {"valid": job.valid, "test": job.test}
    reading = data.reading()
    if earlier is not None:
        stated = {key: value for key, value in reading.items() if key in job.config.given["data"]}
        reading = data.reading_like(earlier.encoder.layout) | stated
    whole = read(job.data, expect=data.names(), **reading)._without_empty_rows()
    if earlier is not None and job.earlier is not None:
        warm_start.check_columns(whole, earlier, job.config, job.earlier)
    if data.weight is not None:
        sample_weights(whole, data.weight)  # so that a bad one is told before the long work

    shares = {split: getattr(data, f"{split}_fraction") * (source is None) for split, source in given.items()}
    ranks = None if data.time is None else _times(whole, job.config)
    tables = {"train": whole}
    if any(shares.values()):
        if ranks is None:
            ordered = data.split == "ordered" if data.split else job.config.training.online
            parts = whole.split(**shares, seed=job.config.training.seed, ordered=ordered)
        else:
            parts = whole._split_by(ranks, **shares)
        tables = {
            split: part for split, part in zip(("train", "valid", "test"), parts, strict=True) if len(part)
        }
    reading.setdefault("like", whole.layout)
    for split, source in given.items():
        if source is not None:
            tables[split] = read(source, **reading)._without_empty_rows()
            if not len(tables[split]):
                raise ValueError(f"the {split} data has no rows")
    return tables


def _times(table: Table, config: Config) -> np.ndarray:
    assert config.data.time is not None
    advice = "for 31/12/2024 or 12/31/2024, set [features] day_first"
    return time_ranks(table, config.data.time, advice=advice, day_first=config.features.get("day_first"))


def _fitted(job: Job, table: Table, weight: str | None) -> Encoder:
    data, features = job.config.data, Features(**job.config.features)
    if weight is not None:
        if weight in label_columns(table, data.label):
            raise ValueError(f"{weight!r} cannot be both the label and the weight")
        if weight in map(table._name, filter(table._has, features._named())):
            raise ValueError(f"{weight!r} is the weight, which is never a feature: take it out of [features]")
        features = dataclasses.replace(features, ignore=[*features.ignore, weight])
    return Encoder.fit(
        table,
        label=data.label,
        positive=data.positive,
        features=features,
        regression=data.regression,
        mlp=takes_dense(job.model, options_of(job.model, job.config.model)),
    )


def _grown(job: Job, table: Table, before: Blueprint, say: Say) -> Encoder:
    encoder = before.encoder.grown(table, min_count=Features(**job.config.features).min_count)
    new = sum(row_counts(encoder.fields)) - sum(row_counts(before.encoder.fields))
    say(f"going on from the earlier model, with {new:,} new ids")
    return encoder


def _options(job: Job, encoder: Encoder) -> dict[str, Any]:
    options = options_of(job.model, job.config.model)
    if takes_num_labels(job.model):
        options["num_labels"] = len(encoder.labels)
    if "num_dense" not in options:
        if not encoder.num_dense:
            return options
        if not takes_dense(job.model, options):
            lacks = "has no MLP" if is_built_in(job.model) else "has no argument num_dense"
            raise ValueError(f"{job.model.__name__} {lacks}, so it takes no dense columns")
    return options | {"num_dense": encoder.num_dense}


def _truths(
    job: Job, tables: dict[str, Table], encoder: Encoder, weight: str | None, group: str | None, say: Say
) -> dict[str, Truth]:
    """Held-out rows that were down-sampled are weighted so as to stand for all rows."""
    data = job.config.data
    truths = {"train": Truth.of(tables["train"], encoder, weight, group)}
    for split, source, rate in (
        ("valid", job.valid, data.valid_negative_rate),
        ("test", job.test, data.test_negative_rate),
    ):
        if (table := tables.get(split)) is None:
            continue
        truth = Truth.of(
            table, encoder, if_present(table, weight, "weight"), if_present(table, group, "group")
        )
        if source is None:
            rate = data.negative_rate
        elif rate is None:
            rate = _evident_rate(split, truth, truths["train"], data.negative_rate, say)
        truths[split] = truth.before_sampling(rate)
    return truths


def _evident_rate(split: str, held_out: Truth, train: Truth, negative_rate: float, say: Say) -> float:
    """1 or `negative_rate`. Sampling divides the odds of a click by the rate, so the odds tell which."""
    if negative_rate == 1:
        return 1
    found, sampled = held_out.mean_label(), train.mean_label()
    odds, sampled_odds = found * (1 - sampled), sampled * (1 - found)  # each times the same factor
    if odds > sampled_odds * negative_rate ** (1 / 3):
        say(f"{split}: by their rate of clicks, these rows are down-sampled too")
        return negative_rate
    if odds <= sampled_odds * negative_rate ** (2 / 3):
        say(f"{split}: by their rate of clicks, these rows are not down-sampled")
        return 1
    raise ValueError(
        f"the {split} data has {found:.2%} clicks and the training data {sampled:.2%}, which does not tell "
        f"whether it was down-sampled: set [data] {split}_negative_rate to {negative_rate}, or to 1 if not"
    )


def _check_monitor(monitor: str | None, labels: list[str]) -> None:
    label = (monitor or "").rpartition(".")[0]
    if label and label not in labels:
        raise ValueError(f"[training] monitor: there is no label {label!r}: {suggestion(label, labels)}")


def _check_labels(encoder: Encoder, rows: Encoded, truth: Truth, regression: bool) -> None:
    for n, (label, own) in enumerate(zip(encoder.labels, truth.for_each_label(), strict=True)):
        counted = own.labels if own.weights is None else own.labels[own.weights > 0]
        if not regression and not np.ptp(counted):
            raise ValueError(f"the label {label!r} is the same in every training row")
        which = "the label" if len(encoder.labels) == 1 else f"the label {label!r}"
        for name in leaking_columns(encoder, rows, n, regression):
            _log.warning(
                f"the column {name!r} alone gives {which} away: unless it is known before the label is, "
                "list it under [features] ignore"
            )
