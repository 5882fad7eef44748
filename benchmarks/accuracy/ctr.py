"""The CTR entries. Every setting was chosen on a validation split."""

from typing import Any

from .entry import Entry

# The files, with their labels, on which the defaults are compared with a logistic regression.
SAMPLES = {"avazu/train-10k": "click", "criteo/train_examples.txt": None, "coupon/coupon.csv.gz": "Y"}
SEEDS = range(3)
_FRAPPE = {"data": "frappe/train.csv", "valid": "frappe/valid.csv", "test": "frappe/test.csv"}
_MARGIN = 0.003  # how far under a published AUC a model may be
_MLP = {"hidden": [200, 200], "dropout": 0.1}
_NORMED_MLP = _MLP | {"batch_norm": True}
_GRAPH = {"steps": 6, "gru": False, "self_attention": False, "share_steps": False}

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
# The same for the models that have no target.
_OTHERS: dict[str, tuple[float | None, float, float, dict[str, Any]]] = {
    "DNN": (0.9840, 3e-3, 0.05, _NORMED_MLP),
    "DeepCrossing": (None, 5e-3, 0.01, {"hidden": [200, 200], "embed_relu": False}),
    "ONN": (None, 3e-3, 0.01, _NORMED_MLP),
    "AutoInt": (0.9831, 1e-2, 1e-3, {"attention_layers": 2, "head_dim": 16}),
}


def _frappe(model: str, rate: float, l2: float, options: dict[str, Any], **training: Any) -> dict[str, Any]:
    """`train`'s options. The rate is cut tenfold after each epoch that does not gain `min_delta` in AUC."""
    recipe: dict[str, Any] = {
        "batch_size": 4096,
        "clip_norm": 10.0,
        "plateau_factor": 0.1,
        "patience": 2,
        "min_delta": 1e-4,
    }
    recipe |= {"monitor": "auc", "unknown_rate": 0.0}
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
            f"frappe/{model}", _FRAPPE, _frappe(model, *rest), {"auc": auc}, {"auc": round(auc - _MARGIN, 4)}
        )
        for model, (auc, *rest) in _LISTED.items()
    ),
    *(
        Entry(f"frappe/{model}", _FRAPPE, _frappe(model, *rest), {} if auc is None else {"auc": auc})
        for model, (auc, *rest) in _OTHERS.items()
    ),
    *(entry for seed in range(3) for entry in _pcrec(seed)),
    *(
        _defaults(path, model, label, seed)
        for path, label in SAMPLES.items()
        for model in ("FM", "DeepFM", "DCN")
        for seed in SEEDS
    ),
    _defaults("porto-seguro/train.csv", "DeepFM", "target"),
    _defaults("libffm/small_train.txt", "FFM", None),
)
