"""Going on from an earlier model: the settings that carry over, those that must agree, and the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ....data import Features, Table
from ....data._label import label_columns
from ....data._table import folded
from ....models._embedding import FieldTable
from ....models._field import Field
from ..._classes import built, defaults, is_built_in
from ..._engine.config import Config, plain
from ..._engine.task import Job, Saved
from ..._store.files import load_weights
from ..._store.folder import WEIGHTS
from .saved import Blueprint, saved_options
from .scoring import same_outputs

_ADVICE = "or train without init"
_CARRIED_DATA = ("label", "positive", "regression", "delimiter", "columns")
_FREE_FEATURES = ("min_count", "ignore")
_FREE_OPTIONS = ("sparse", "init_std")  # and any rate of dropout


def inherited_config(earlier: Saved) -> dict[str, Any]:
    config = earlier.manifest["config"]
    chosen_by_trainer = {"num_dense", "num_labels", "sparse"} - set(config["model"])
    options = {key: x for key, x in saved_options(earlier.root).items() if key not in chosen_by_trainer}
    data = {key: config["data"][key] for key in _CARRIED_DATA}
    return {"data": data, "features": config["features"], "model": options}


def check_settings(job: Job, earlier: Saved) -> None:
    """Raises for a setting that would make another model, or give its ids another meaning."""
    given, before = job.config.given, inherited_config(earlier)
    features = {key: x for key, x in given["features"].items() if key not in _FREE_FEATURES}
    options = {
        key: x for key, x in given["model"].items() if key not in _FREE_OPTIONS and "dropout" not in key
    }
    meaning = {key: x for key, x in given["data"].items() if key in ("positive", "regression")}
    for name, now, then in (
        ("data", meaning, before["data"]),
        ("features", features, plain(vars(Features())) | before["features"]),
        ("model", options, plain(defaults(job.model)) | before["model"]),
    ):
        for key, value in now.items():
            if value != then.get(key):
                raise ValueError(
                    f"the model in {earlier.folder} has [{name}] {key} = {then.get(key)!r}, and a warm start "
                    f"cannot change it to {value!r}: leave the key out, {_ADVICE}"
                )
    rate = earlier.manifest["config"]["data"].get("negative_rate", 1)
    if rate != 1 and "negative_rate" not in given["data"]:
        raise ValueError(
            f"the model in {earlier.folder} was trained with [data] negative_rate = {rate}: give the rate of "
            "these rows too, which is 1 if none was dropped"
        )
    if job.config.training.pretrain_epochs:
        raise ValueError("[training] pretrain_epochs does not go with a warm start, which has its weights")


def check_columns(table: Table, before: Blueprint, config: Config, earlier: Saved) -> None:
    """Raises unless the rows have the columns that the earlier model reads, and no new one."""
    encoder, data, model = before.encoder, config.data, f"the model in {earlier.folder}"
    used = list(dict.fromkeys(name for feature in encoder._features for name in feature.sources()))
    if missing := [name for name in (*used, *encoder.labels) if not table._has(name)]:
        raise ValueError(
            f"{table._source} has other columns than {model}: it lacks {', '.join(map(repr, missing))}. "
            f"Supply them, {_ADVICE}"
        )
    if "label" in config.given["data"] and label_columns(table, data.label) != label_columns(
        table, encoder.label
    ):
        raise ValueError(f"{model} predicts {encoder.label!r}, and not {data.label!r}: name that, {_ADVICE}")

    features = {table._name(name) for name in used}
    own = {
        table._name(name)
        for feature in encoder._features
        for name in feature.sources()
        if name == feature.name
    }
    ignored = {table._name(name) for name in config.features.get("ignore", ()) if table._has(name)}
    weight = set() if data.weight is None else {table._name(data.weight)}
    if taken := sorted(own & ignored | features & weight):
        raise ValueError(f"{taken[0]!r} is a feature of {model}, and must stay one: keep it so, {_ADVICE}")

    # The earlier weights are not among the known columns, so that forgetting them does not pass in silence.
    known = set(map(folded, encoder.layout["columns"]))
    if before.weight is not None:
        known.discard(folded(before.weight))
    roles = {table._name(name) for name in (data.weight, data.group, data.time) if name is not None}
    explained = roles | ignored | {"__index_level_0__"}
    if new := [name for name in table.columns if folded(name) not in known and name not in explained]:
        raise ValueError(
            f"{table._source} has other columns than {model}, which cannot take {', '.join(map(repr, new))}. "
            f"Name a column of weights as weight, list any other under [features] ignore, {_ADVICE}"
        )


def has_learned(earlier: Saved) -> bool:
    """Or else it is the constant, whose weights are zeros that no step would move."""
    results = earlier.manifest["metrics"]
    return results["best_epoch"] != 0 or "start" in results


@torch.no_grad()
def take_weights(model: nn.Module, fields: Sequence[Field], before: Blueprint, earlier: Saved) -> None:
    """Give `model`, whose `fields` have grown, the earlier weights. A new id starts as the unknown id."""
    kind = type(model)
    old = built(kind, before.encoder.fields, options=before.options)
    as_built = {name: tensor.clone() for name, tensor in old.named_buffers()}
    load_weights(old, earlier.root / WEIGHTS, own_class=not is_built_in(kind))

    tables = {name: module for name, module in model.named_modules() if isinstance(module, FieldTable)}
    for name, table in tables.items():
        table._grow_from(old.get_submodule(name))
    done = {table.weight.data_ptr() for table in tables.values()}
    growth = [(then.size, now.size) for then, now in zip(before.encoder.fields, fields, strict=True)]
    weights = old.state_dict()
    for name, tensor in model.state_dict().items():
        # Such as offsets, which follow from the fields' sizes.
        is_index = name in as_built and not tensor.is_floating_point() and as_built[name].equal(weights[name])
        if tensor.data_ptr() not in done and not is_index:
            tensor.copy_(_grown(weights[name], tensor.shape, growth, f"{name} of {kind.__name__}"))
    # The layout of a user's tables was inferred from their shapes, so it is put to the test.
    if not is_built_in(kind) and not same_outputs(model, old, before.encoder):
        raise ValueError(
            f"a warm start cannot tell which rows of {kind.__name__}'s tables belong to which ids: "
            "build them with fastctr.models.blocks, or keep the fields in their order"
        )


def _grown(known: Tensor, shape: torch.Size, growth: list[tuple[int, int]], title: str) -> Tensor:
    """A tensor with a row for each id of one field, or of one field after another."""
    if known.shape == shape:
        return known
    rows, all_rows = (len(known), shape[0]), tuple(map(sum, zip(*growth, strict=True)))
    if known.shape[1:] != shape[1:] or rows not in (*growth, all_rows):
        raise ValueError(
            f"a warm start cannot grow {title} from {list(known.shape)} to {list(shape)}: only a table with "
            "a row for each id of a field, or of all fields in order, can grow"
        )
    spans = growth if rows == all_rows else [rows]
    parts = known.split([then for then, _ in spans])
    grown = [
        (part, part[:1].expand(now - then, *shape[1:]))
        for part, (then, now) in zip(parts, spans, strict=True)
    ]
    return torch.cat([piece for pair in grown for piece in pair])
