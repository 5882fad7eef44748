"""The CTR entries. Every setting was chosen on a validation split."""

from typing import Any

from .entry import Entry

# The files, with their labels, on which the defaults are compared with a logistic regression.
SAMPLES = {"avazu/train-10k": "click", "criteo/train_examples.txt": None, "coupon/coupon.csv.gz": "Y"}
SEEDS = range(3)
_SPLITS = {"data": "train", "valid": "valid", "test": "test"}
_FRAPPE = {argument: f"frappe/{split}.csv" for argument, split in _SPLITS.items()}
_GAMES = {argument: f"amazon-games/{split}.csv" for argument, split in _SPLITS.items()}
_MARGIN, _NARROW_MARGIN = 0.003, 0.002  # how far under a published AUC a model may be
_MLP = {"hidden": [200, 200], "dropout": 0.1}
_NORMED_MLP = _MLP | {"batch_norm": True}
_GRAPH = {"steps": 6, "gru": False, "self_attention": False, "share_steps": False}
_ATTENTION = {"attention_layers": 2, "num_heads": 4, "head_dim": 8, "scaled": False, "init_std": 0.03}
_TWO_STREAMS = {
    "hidden": [400],
    "second_hidden": [100],
    "num_heads": 5,
    "context": ["user"],
    "second_context": ["item"],
    "gate_hidden": [400],
}

# model: test AUC in BARS, learning rate, L2 on the tables, the model's options
_LISTED: dict[str, tuple[float, float, float, dict[str, Any]]] = {
    "LR": (0.9356, 2e-2, 1e-5, {}),
    "FM": (0.9671, 1e-2, 5e-6, {}),
    "FFM": (0.9786, 1e-2, 1e-6, {}),
    "WideDeep": (0.9831, 3e-3, 0.05, _NORMED_MLP),
    "PNN": (0.9841, 5e-3, 0.01, _MLP),
    "DeepFM": (0.9839, 3e-3, 0.05, _NORMED_MLP),
    "NFM": (0.9804, 1e-2, 1e-4, _MLP | {"batch_norm": False, "interaction_dropout": 0.0}),
    "AFM": (0.9697, 3e-2, 1e-5, {"attention_dim": 32, "dropout": 0.0}),
    "DCN": (0.9834, 3e-3, 0.05, _NORMED_MLP | {"cross_layers": 3}),
    "XDeepFM": (0.9841, 3e-3, 0.05, _NORMED_MLP | {"cin_sizes": [64]}),
    "FiGNN": (0.9761, 5e-3, 1e-3, _GRAPH),
}
# The same for those that must come within the narrow margin.
_CLOSE: dict[str, tuple[float, float, float, dict[str, Any]]] = {
    "FwFM": (0.9776, 1e-2, 5e-6, {}),
    "AutoInt": (0.9831, 1e-2, 1e-3, _ATTENTION),
    "FiBiNET": (0.9832, 3e-3, 0.05, _NORMED_MLP | {"kernel": "shared", "reduction": 2}),
    "DCNv2": (0.9845, 3e-3, 0.05, _NORMED_MLP | {"cross_layers": 3}),
    "MaskNet": (0.9837, 3e-3, 0.05, _MLP | {"blocks": [50, 50, 50], "embed_norm": False}),
    "FinalMLP": (0.9861, 3e-3, 0.05, _TWO_STREAMS | {"dropout": 0.4, "batch_norm": True}),
    "FinalNet": (0.9857, 3e-3, 0.05, _NORMED_MLP | {"hidden": [400, 400], "second_hidden": [400]}),
}
# And for those that have no target.
_OTHERS: dict[str, tuple[float | None, float, float, dict[str, Any]]] = {
    "DNN": (0.9840, 3e-3, 0.05, _NORMED_MLP),
    "DeepCrossing": (None, 5e-3, 0.01, {"hidden": [200, 200], "embed_relu": False}),
    "ONN": (None, 3e-3, 0.01, _NORMED_MLP),
    "DLRM": (None, 5e-3, 0.01, _NORMED_MLP),
}
_OWN_SCHEDULES = {"AutoInt": {"plateau_factor": 0.5, "patience": 4}}


def _frappe(model: str, rate: float, l2: float, options: dict[str, Any], **training: Any) -> dict[str, Any]:
    """`train`'s options. The rate is cut tenfold after each epoch that does not gain `min_delta` in AUC."""
    recipe: dict[str, Any] = {
        "batch_size": 4096,
        "clip_norm": 10.0,
        "plateau_factor": 0.1,
        "patience": 2,
        "min_delta": 1e-4,
    }
    recipe |= {"monitor": "auc", "unknown_rate": 0.0} | _OWN_SCHEDULES.get(model, {})
    config = {
        "features": {"default": "categorical", "min_count": 1},
        "model": options if model == "LR" else {"embed_dim": 10} | options,
        "training": recipe | {"learning_rate": rate, "l2": l2} | training,
    }
    return {"model": model, "label": "label", "config": config}


def _pcrec(seed: int) -> list[Entry]:
    """An FM alone and with a peer. Neither stops early, so both see as many epochs."""
    alone = _frappe("FM", *_LISTED["FM"][1:], seed=seed, epochs=25, patience=25)
    peers = alone | {"config": alone["config"] | {"pcrec": {}}}
    return [Entry(f"pcrec/alone/{seed}", _FRAPPE, alone), Entry(f"pcrec/peers/{seed}", _FRAPPE, peers)]


def _games(model: str, options: dict[str, Any], **targets: float) -> Entry:
    """A candidate, and the last items that its user reviewed."""
    features = {"categorical": ["item"], "sequence": {"history": "item"}, "min_count": 1}
    config = {"features": features, "model": options, "training": {"monitor": "auc"}}
    options = {"model": model, "label": "label", "config": config}
    return Entry(f"amazon-games/{model}", _GAMES, options, targets=targets)


def _defaults(path: str, model: str, label: str | None, seed: int = 0) -> Entry:
    name, options = (
        f"defaults/{path.partition('/')[0]}/{model}/{seed}",
        {"model": model, "label": label, "seed": seed},
    )
    targets = {"auc": 0.81} if name.startswith("defaults/coupon/DeepFM") else {}
    return Entry(name, {"data": path}, options, targets=targets)


ENTRIES = (
    *(
        Entry(
            f"frappe/{model}", _FRAPPE, _frappe(model, *rest), {"auc": auc}, {"auc": round(auc - margin, 4)}
        )
        for table, margin in ((_LISTED, _MARGIN), (_CLOSE, _NARROW_MARGIN))
        for model, (auc, *rest) in table.items()
    ),
    *(
        Entry(f"frappe/{model}", _FRAPPE, _frappe(model, *rest), {} if auc is None else {"auc": auc})
        for model, (auc, *rest) in _OTHERS.items()
    ),
    _games("DIN", {}, auc=0.855),
    _games("DNN", {"embed_dim": 16, "hidden": [200, 80], "dropout": 0.0, "batch_norm": False}),
    *(entry for seed in SEEDS for entry in _pcrec(seed)),
    *(
        _defaults(path, model, label, seed)
        for path, label in SAMPLES.items()
        for model in ("FM", "DeepFM", "DCN")
        for seed in SEEDS
    ),
    _defaults("porto-seguro/train.csv", "DeepFM", "target"),
    _defaults("libffm/small_train.txt", "FFM", None),
)
