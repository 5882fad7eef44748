"""The documented calls on what `train` and `load` return. `make lint` has mypy check them."""

import numpy as np

from fastctr.training import Recommendation, evaluate, export, load, predict, train


def on_a_ctr_model(kind: type) -> list[np.ndarray]:
    results = train(["a.csv", "b.csv"], model=kind, label="click", weight="w", init="yesterday")
    print(
        results["test"]["auc"], results.folder.name, evaluate(results, "c.csv"), export(results, model=kind)
    )
    trained = load(results, model=kind)
    print(trained.encoder.fields, trained.model, trained.results, trained.evaluate("c.csv", group="user"))
    request = {"user": "u7", "item": ["a", "b"]}
    return [trained.predict(request), trained.inputs(request)["ids"], predict("run", request, keep=["id"])]


def on_a_matching_model() -> list[Recommendation]:
    trained = load("run")
    return trained.recommend(trained.users, k=len(trained.items), include_seen=True)
