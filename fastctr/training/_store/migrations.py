"""What earlier releases wrote, as this one reads it.

The tables here describe format 1, and never change. It has no checksums, so its files are checked by their
shapes. Its job holds every setting, where a later one holds those that the user gave.

Format 3 only adds keys to format 2, whose absence means what they default to.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from .._classes import check_options, model_class
from .damage import blaming, check_shape
from .files import read_json, tensor_names

_DEFAULTS: dict[str, dict[str, Any]] = {
    "data": {
        "label": None,
        "positive": None,
        "regression": False,
        "user": None,
        "item": None,
        "time": None,
        "format": None,
        "header": None,
        "delimiter": None,
        "columns": None,
        "skip": None,
        "quote": None,
        "decimal": None,
        "split": None,
        "valid_fraction": 0.1,
        "test_fraction": 0.1,
    },
    "training": {
        "seed": 0,
        "epochs": 100,
        "batch_size": None,
        "optimizer": "adam",
        "learning_rate": 0.001,
        "l1": 0.0,
        "l2": 0.0,
        "network_l1": 0.0,
        "network_l2": 0.0,
        "clip_norm": None,
        "monitor": None,
        "patience": 5,
        "min_delta": 0.0,
        "plateau_factor": 1.0,
        "online": False,
        "pretrain_epochs": 0,
        "precision": "float32",
        "checkpoint_steps": 10_000,
    },
    "pcrec": {
        "rate_ratio": 0.5,
        "method": "layer",
        "criterion": "entropy",
        "alpha": 30.0,
        "bins": 10,
        "gamma": None,
        "percentile": None,
        "only": None,
    },
}
_MODEL_DEFAULTS: dict[str, dict[str, Any]] = {
    "GMF": {"[training] learning_rate": 0.005},
    "LRML": {"[training] learning_rate": 0.005, "[model] share_relation": False},
    "MLP": {"[training] learning_rate": 0.005},
    "NeuMF": {"[training] learning_rate": 0.005},
    "TransRec": {"[training] learning_rate": 0.005},
}

# The options that each model saved.
_TABLES = "embed_dim init_std sparse"
_TOWER = f"{_TABLES} hidden dropout batch_norm"
_CTR_OPTIONS = {
    "AFM": f"{_TABLES} attention_dim attention_dropout dropout",
    "AutoInt": f"{_TOWER} num_dense attention_layers num_heads head_dim",
    "DCN": f"{_TOWER} num_dense cross_layers",
    "DNN": f"{_TOWER} num_dense",
    "DeepCrossing": f"{_TOWER} num_dense embed_relu",
    "DeepFM": f"{_TOWER} num_dense",
    "FFM": _TABLES,
    "FM": _TABLES,
    "FiGNN": f"{_TABLES} self_attention num_heads head_dim steps gru share_steps",
    "LR": "sparse",
    "NFM": f"{_TOWER} num_dense interaction_dropout",
    "ONN": f"{_TOWER} num_dense operation user_fields item_fields",
    "PNN": f"{_TOWER} num_dense product kernel combine",
    "WideDeep": f"{_TOWER} num_dense crosses cross_buckets",
    "XDeepFM": f"{_TOWER} num_dense cin_sizes cin_bias cin_activation cin_split_half",
}
_MATCHING_OPTIONS = {
    "ConvNCF": f"{_TABLES} channels dropout",
    "GMF": f"{_TABLES} objective",
    "LRML": f"{_TABLES} memory_size margin share_relation",
    "MLP": _TOWER,
    "NNCF": f"{_TOWER} neighbour_dim channels kernel_size pool_size hide_target objective",
    "NeuMF": f"{_TOWER} mlp_embed_dim share_embeddings",
    "ONCF": _TOWER,
    "TransRec": "embed_dim distance sparse",
}

# Shapes, as `check_shape` takes them.
_NUMBER = int | float
_JOB = {
    "the model": str,
    "the training data": str,
    "the validation data": str | None,
    "the test data": str | None,
}
_MANIFEST = {
    "fastctr": str,
    "model": str,
    "config": {
        "data": dict.fromkeys(_DEFAULTS["data"], object),
        "training": dict.fromkeys(_DEFAULTS["training"], object),
        "model": dict,
        "features": dict,
        "matching": dict,
    },
    "job": _JOB,
    "metrics": {"model": str, "best_epoch": int, "history": [{"epoch": int, "loss": _NUMBER}]},
}
_MATCHING = {
    "k": int | list,
    "sample": int | str,
    "negatives": int | None,
    "sample_l2": _NUMBER,
    "time_format": str | None,
    "rating": str | None,
    "min_rating": _NUMBER | None,
    "neighbours": int,
    "neighbour_method": str,
    "pretrain_learning_rate": _NUMBER,
}
_LAYOUT = {"format": str, "columns": [str]}
_CSV_LAYOUT = {"header": bool, "delimiter": str, "quote": str, "decimal": str}
_ENCODER = {
    "version": int,
    "layout": _LAYOUT,
    "label": {"column": str, "positive": str | None, "regression": bool},
    "features": [{"kind": str, "name": str}],
}
_SCALED = {"missing": [str], "mean": _NUMBER, "deviation": _NUMBER, "limit": _NUMBER, "gaps": bool}
_TOKENS = {"buckets": int | None, "vocabulary": [str]}
_FEATURES = {
    "numeric": _SCALED,
    "dense": _SCALED,
    "bucketed": {"missing": [str], "low": int, "high": int},
    "categorical": _TOKENS,
    "cross": _TOKENS | {"columns": [str], "numbers": [str], "missing": [str]},
    "multi": _TOKENS | {"slots": int, "separator": str},
    "sparse": _TOKENS | {"slots": int, "by": str, "first": int, "last": int, "scale": _NUMBER},
}


def manifest_from_format_1(manifest: dict[str, Any], root: Path, given: Collection[str]) -> dict[str, Any]:
    """The manifest of the model in `root`, whose files it checks. `given` is as in `job_from_format_1`."""
    check_shape(manifest, _MANIFEST)
    _check_metrics(manifest["metrics"])
    if manifest["model"] in _CTR_OPTIONS:
        _check_ctr_files(root, manifest["model"])
    elif manifest["model"] in _MATCHING_OPTIONS:
        _check_matching_files(root, manifest["model"])
    else:
        raise ValueError(f"there is no model {manifest['model']!r}")
    tensor_names(root / "weights.safetensors")
    return manifest | {"job": job_from_format_1(manifest["job"], given), "files": {}}


def job_from_format_1(job: dict[str, Any], given: Collection[str]) -> dict[str, Any]:
    """Without the settings that were at their defaults.

    Nothing tells whether the user spelt one of those out, so it stays if it is among the keys `given` now.
    """
    check_shape(job, _JOB)
    defaults = {f"[{name}] {key}": value for name, table in _DEFAULTS.items() for key, value in table.items()}
    defaults |= _MODEL_DEFAULTS.get(job["the model"], {})
    implied = {key for key, value in defaults.items() if key not in given and job.get(key) == value}
    kept = {key: value for key, value in job.items() if key not in implied}
    return kept | {"[pcrec]": "[pcrec] rate_ratio" in job}


def upgraded_ctr(saved: dict[str, Any], regression: bool) -> dict[str, Any]:
    """The content of ctr.json. In format 1, a regression's model gives the label itself."""
    return {"target": {"regression": regression}, "weight": None, "group": None} | saved


def upgraded_ids(saved: dict[str, Any]) -> dict[str, Any]:
    """The content of ids.json. Format 1 has ids in its own spelling, and knows only the chosen items."""
    if "written" in saved:
        return saved
    layout = saved["layout"] | {"spelling": 1}
    return saved | {"written": {"users": {}, "items": {}}, "strangers": {}, "layout": layout}


def _check_metrics(metrics: dict[str, Any]) -> None:
    for split in metrics.keys() & {"valid", "test", "online"}:
        check_shape(metrics, {split: dict})
        scores = {split: dict.fromkeys(metrics[split], _NUMBER | None)}
        check_shape(metrics, scores)
        if split == "valid":
            check_shape(metrics, {"history": [scores]})
        if split == "online":
            check_shape(metrics, {"online_history": [{"rows": int, **scores}]})


def _check_ctr_files(root: Path, model: str) -> None:
    with blaming(path := root / "ctr.json"):
        saved = read_json(path)
        _check_options(saved, model, _CTR_OPTIONS[model])
        check_shape(saved, {"inputs": [str]})
    with blaming(path := root / "encoder" / "encoder.json"):
        encoder = read_json(path)
        check_shape(encoder, _ENCODER)
        _check_layout(encoder["layout"])
        for feature in encoder["features"]:
            if feature["kind"] not in _FEATURES:
                raise ValueError(f"there is no kind of column {feature['kind']!r}")
            check_shape(feature, _FEATURES[feature["kind"]], f"the column {feature['name']!r}")


def _check_matching_files(root: Path, model: str) -> None:
    with blaming(path := root / "matching.json"):
        saved = read_json(path)
        _check_options(saved, model, _MATCHING_OPTIONS[model])
        check_shape(saved, {"matching": _MATCHING})
    with blaming(path := root / "ids.json"):
        ids = read_json(path)
        check_shape(ids, {"users": [str], "items": [str], "layout": _LAYOUT})
        _check_layout(ids["layout"])
    with blaming(path := root / "pairs.safetensors"):
        if "train" not in tensor_names(path):
            raise ValueError("it has no training pairs")


def _check_options(saved: Any, model: str, names: str) -> None:
    check_shape(saved, {"options": dict.fromkeys(names.split(), object)})
    check_options(model_class(model), saved["options"], reserved=["num_items", "neighbours"])


def _check_layout(layout: dict[str, Any]) -> None:
    if layout["format"] == "csv":
        check_shape(layout, _CSV_LAYOUT, "'layout'")
