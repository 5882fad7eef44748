"""The tables of docs/accuracy.md, from the saved records."""

import json
from statistics import mean

from .._table import RESULTS, Table
from .ctr import SAMPLES, SEEDS
from .entry import Record


def _records() -> dict[str, Record]:
    return json.loads((RESULTS / "accuracy.json").read_text())


def _test(record: Record, metric: str) -> float:
    return record["metrics"]["test"][metric]


def _given(figures: dict[str, float], metric: str, digits: int) -> str:
    return f"{figures[metric]:.{digits}f}" if metric in figures else ""


def _best_epoch(record: Record) -> str:
    return f"{record['metrics']['best_epoch']:g}"


def frappe() -> Table:
    records = [record for name, record in _records().items() if name.startswith("frappe/")]
    rows = [
        [
            f"`{record['options']['model']}`",
            f"{_test(record, 'auc'):.4f}",
            _given(record["published"], "auc", 4),
            _given(record["targets"], "auc", 4),
            f"{_test(record, 'log_loss'):.4f}",
            _best_epoch(record),
        ]
        for record in sorted(records, key=lambda record: -_test(record, "auc"))
    ]
    return Table(["model", "test AUC", "BARS", "target", "log loss", "best epoch"], rows)


def histories() -> Table:
    records = _records()
    table = Table(["model", "the history is", "test AUC", "target", "log loss"], text_columns=2)
    for model, pooling in (("DIN", "weighted by attention"), ("DNN", "averaged")):
        record = records[f"amazon-games/{model}"]
        auc, log_loss = (f"{_test(record, metric):.4f}" for metric in ("auc", "log_loss"))
        table.rows.append([f"`{model}`", pooling, auc, _given(record["targets"], "auc", 3), log_loss])
    return table


def defaults() -> Table:
    records, logistic = _records(), dict(Table.saved("logistic").rows)
    table = Table(["file", "a constant", "logistic regression", "`FM`", "`DeepFM`", "`DCN`"])

    def over_seeds(sample: str, model: str, metric: str) -> str:
        return f"{mean(_test(records[f'defaults/{sample}/{model}/{seed}'], metric) for seed in SEEDS):.4f}"

    for path in SAMPLES:
        sample = path.partition("/")[0]
        losses = [over_seeds(sample, model, "log_loss") for model in ("FM", "DeepFM", "DCN")]
        table.rows.append([sample, over_seeds(sample, "FM", "baseline_log_loss"), logistic[path], *losses])
    return table


def matching() -> Table:
    heading = [
        "data",
        "model",
        "test HR@10",
        "published",
        "target",
        "test NDCG@10",
        "published",
        "best epoch",
    ]
    rows = [
        [
            name.partition("/")[0],
            f"`{record['options']['model']}`",
            f"{_test(record, 'hr@10'):.3f}",
            _given(record["published"], "hr@10", 3),
            _given(record["targets"], "hr@10", 3),
            f"{_test(record, 'ndcg@10'):.3f}",
            _given(record["published"], "ndcg@10", 3),
            _best_epoch(record),
        ]
        for name, record in _records().items()
        if "hr@10" in record["metrics"]["test"] and not name.startswith("pcrec")
    ]
    return Table(heading, rows, text_columns=2)


def pcrec() -> Table:
    records = _records()
    table = Table(["model", "metric", "trained", *(f"seed {seed}" for seed in SEEDS), "mean"], text_columns=3)
    for group, model, metric in (
        ("pcrec", "FM", "auc"),
        ("pcrec-neumf", "NeuMF", "hr@10"),
        ("pcrec-neumf", "NeuMF", "ndcg@10"),
    ):
        for arm, trained in (("alone", "alone"), ("peers", "with a peer")):
            values = [_test(records[f"{group}/{arm}/{seed}"], metric) for seed in SEEDS]
            cells = [f"{value:.4f}" for value in (*values, mean(values))]
            table.rows.append([f"`{model}`", metric.upper(), trained, *cells])
    return table
