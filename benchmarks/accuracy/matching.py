"""The matching entries. Every setting was chosen on the validation split."""

from typing import Any

from .entry import Entry

_MOVIELENS = {"user": "user_id", "item": "item_id", "time": "timestamp"}
GMF_HIT_RATE = 0.6405  # the result of ml-100k/GMF, which its rivals must come within 0.03 of


def _small(name: str, model: dict[str, Any], matching: dict[str, Any], **training: Any) -> Entry:
    shared = {"epochs": 30, "batch_size": 1024, "learning_rate": 0.01, "patience": 4, "plateau_factor": 0.5}
    config = {"model": model, "training": shared | training, "matching": matching}
    return Entry(
        f"ml-100k/{name}",
        {"data": "ml-100k/ml-100k.inter"},
        {"model": name, **_MOVIELENS, "config": config},
        targets={} if name == "GMF" else {"hr@10": round(GMF_HIT_RATE - 0.03, 4)},
    )


_NEUMF: dict[str, Any] = {
    "model": {"embed_dim": 32, "mlp_embed_dim": 16, "hidden": [16, 8]},
    "training": {
        "epochs": 10,
        "batch_size": 2048,
        "learning_rate": 0.005,
        "l2": 1e-6,
        "patience": 2,
        "plateau_factor": 0.3,
    },
}
_TRANSREC = {
    "model": {"embed_dim": 32, "distance": "squared"},
    "training": {
        "epochs": 12,
        "batch_size": 4096,
        "learning_rate": 0.03,
        "l2": 3e-6,
        "patience": 2,
        "plateau_factor": 0.3,
    },
    "matching": {"sample": 100, "negatives": 4},
}


def _pcrec(seed: int) -> list[Entry]:
    """NeuMF alone and with a peer. Neither stops early, so both see as many epochs."""
    config = _NEUMF | {"training": _NEUMF["training"] | {"patience": 10, "seed": seed}}
    return [
        Entry(
            f"pcrec-neumf/{name}/{seed}",
            {"data": "ml-1m/ml-1m.inter"},
            {"model": "NeuMF", **_MOVIELENS, "config": config | more},
        )
        for name, more in (("alone", {}), ("peers", {"pcrec": {}}))
    ]


ENTRIES = (
    Entry(
        "ml-1m/NeuMF",
        {"data": "ml-1m/ml-1m.inter"},
        {"model": "NeuMF", **_MOVIELENS, "config": _NEUMF},
        published={"hr@10": 0.688, "ndcg@10": 0.410},
        targets={"hr@10": 0.68},
    ),
    Entry(
        "amazon-games/TransRec",
        {"data": "amazon-games/Video.txt"},
        {"model": "TransRec", "user": "c0", "item": "c1", "config": _TRANSREC},
        published={"hr@10": 0.684, "ndcg@10": 0.456},
        targets={"hr@10": 0.66},
    ),
    _small("GMF", {"embed_dim": 16}, {}, l2=1e-5),
    _small(
        "NNCF",
        {"embed_dim": 32, "neighbour_dim": 4, "channels": 4, "hidden": [32], "dropout": 0.0},
        {"neighbours": 9},
        epochs=12,
        learning_rate=0.005,
        l2=1e-5,
    ),
    _small(
        "ConvNCF",
        {"embed_dim": 16, "channels": 16},
        {"pretrain_learning_rate": 0.01, "negatives": 2},
        epochs=8,
        pretrain_epochs=20,
        learning_rate=0.003,
        l2=1e-5,
        patience=3,
    ),
    _small("LRML", {"embed_dim": 16, "margin": 0.3, "share_relation": False}, {"negatives": 8}, epochs=24),
    *(entry for seed in range(3) for entry in _pcrec(seed)),
)
