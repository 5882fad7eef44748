import math

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from fastctr.training._tasks.ctr.metrics import calibration_curve, click_metrics, regression_metrics, sigmoid
from fastctr.training._tasks.ctr.truth import Truth


def logit(scores):
    return np.log(scores / (1 - scores))


def labelled(*labels):
    return Truth(np.array(labels, float))


def test_values_worked_by_hand():
    scores, truth = np.array([0.2, 0.5, 0.5, 0.8]), labelled(0, 0, 1, 1)
    assert click_metrics(logit(scores), truth) == pytest.approx(
        {"auc": 3.5 / 4, "log_loss": -math.log(0.4) / 2, "pearson": 0.5**0.5, "rmse": 0.145**0.5}
        | {"baseline_log_loss": math.log(2), "calibration": 1}
    )
    rare = click_metrics(logit(scores / 2), truth, base_rate=0.1)
    assert (rare["baseline_log_loss"], rare["calibration"]) == pytest.approx((-math.log(0.09) / 2, 0.5))
    assert regression_metrics(scores, truth, mean=0)["baseline_rmse"] == pytest.approx(0.5**0.5)


def test_saturated_scores_keep_their_order_and_their_loss():
    metrics = click_metrics(np.array([100.0, 200.0]), labelled(0, 1))
    assert (metrics["auc"], metrics["log_loss"]) == (1, 50)


def test_undefined_metrics_are_none():
    def undefined(metrics):
        return [name for name, value in metrics.items() if value is None]

    assert undefined(click_metrics(np.arange(3.0), labelled(1, 1, 1))) == ["auc", "pearson"]
    assert undefined(click_metrics(np.full(3, 0.1), labelled(0, 1, 1))) == ["pearson"]
    assert undefined(regression_metrics(np.ones(1), labelled(0))) == ["pearson"]
    assert len(undefined(click_metrics(np.ones(0), labelled()))) == 6
    apart = Truth(np.array([0.0, 1]), groups=np.array([0, 1]))
    assert undefined(click_metrics(np.arange(2.0), apart)) == ["gauc"]


@pytest.mark.parametrize("seed", range(5))
def test_weights_and_groups_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    logits, labels = random.normal(size=300).round(1), random.integers(2, size=300).astype(float)
    weights, groups = random.exponential(size=300), random.integers(-1, 60, size=300)
    metrics = click_metrics(logits, Truth(labels, weights, groups))
    assert metrics["auc"] == pytest.approx(roc_auc_score(labels, logits, sample_weight=weights))
    assert metrics["log_loss"] == pytest.approx(log_loss(labels, sigmoid(logits), sample_weight=weights))
    mixed = [rows for rows in (groups == n for n in range(60)) if len(set(labels[rows])) == 2]
    each = [roc_auc_score(labels[rows], logits[rows], sample_weight=weights[rows]) for rows in mixed]
    assert metrics["gauc"] == pytest.approx(np.average(each, weights=[weights[rows].sum() for rows in mixed]))


@pytest.mark.parametrize("measure", [click_metrics, regression_metrics])
def test_a_weight_counts_as_that_many_rows(measure):
    random = np.random.default_rng(0)
    outputs, counts = random.normal(size=100), random.integers(4, size=100)
    truth = Truth(random.integers(2, size=100).astype(float), groups=random.integers(9, size=100))
    rows = np.repeat(np.arange(100), counts)
    weighted = Truth(truth.labels, counts / 3, truth.groups)
    assert measure(outputs, weighted) == pytest.approx(measure(outputs[rows], truth.take(rows)))


def test_the_calibration_curve_leaves_out_rows_of_no_weight():
    truth = Truth(np.array([1.0, 0, 1]), np.array([1.0, 0, 3]))
    assert calibration_curve(np.array([0.75, 0.5, 0.25]), truth) == [
        {"score": 0.25, "label": 1},
        {"score": 0.75, "label": 1},
    ]
