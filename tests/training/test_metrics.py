import math

import pytest
import torch

from fastctr.training._metrics import click_metrics, regression_metrics


def test_values_worked_by_hand():
    scores, labels = torch.tensor([0.2, 0.5, 0.5, 0.8], dtype=torch.float64), torch.tensor([0.0, 0, 1, 1])
    assert click_metrics(scores.logit(), labels) == pytest.approx(
        {"auc": 3.5 / 4, "log_loss": -math.log(0.4) / 2, "pearson": 0.5**0.5, "rmse": 0.145**0.5}
        | {"baseline_log_loss": math.log(2), "calibration": 1}
    )
    rare = click_metrics((scores / 2).logit(), labels, base_rate=0.1)
    assert (rare["baseline_log_loss"], rare["calibration"]) == pytest.approx((-math.log(0.09) / 2, 0.5))
    assert regression_metrics(scores, labels, mean=0)["baseline_rmse"] == pytest.approx(0.5**0.5)


def test_saturated_scores_keep_their_order_and_their_loss():
    metrics = click_metrics(torch.tensor([100.0, 200.0]), torch.tensor([0.0, 1.0]))
    assert (metrics["auc"], metrics["log_loss"]) == (1, 50)


def test_undefined_metrics_are_none():
    def undefined(metrics):
        return [name for name, value in metrics.items() if value is None]

    assert undefined(click_metrics(torch.randn(3), torch.ones(3))) == ["auc", "pearson"]
    assert undefined(click_metrics(torch.full((3,), 0.1), torch.tensor([0.0, 1, 1]))) == ["pearson"]
    assert undefined(regression_metrics(torch.ones(1), torch.zeros(1))) == ["pearson"]
    assert len(undefined(click_metrics(torch.ones(0), torch.ones(0)))) == 6
