"""A model that defines its own loss, and the criterion that it is given."""

import math

import pytest
import torch

from fastctr.models.blocks import Criterion
from fastctr.training import load

from .clicks import fit, rows, weights
from .own_models import Distilling, OfBlocks, Plain

pytestmark = pytest.mark.usefixtures("clicks")


@pytest.mark.parametrize("taught", [False, True])
@pytest.mark.parametrize(
    ("shape", "regression", "rate"),
    [((5,), False, 1.0), ((5,), False, 0.25), ((5,), True, 1.0), ((5, 2), False, 1.0), ((5, 2), True, 1.0)],
)
def test_the_criterion_against_plain_loops(shape, taught, regression, rate):
    logits, teacher = torch.randn(2, *shape, dtype=torch.float64)
    targets, row_weights = torch.randint(2, shape).double(), torch.rand(5, dtype=torch.float64)

    def score(logit):
        return logit if regression else 1 / (1 + rate * math.exp(-logit))

    expected = 0.0
    for row in range(5):
        for z, other, label in zip(
            *(x[row].view(-1).tolist() for x in (logits, teacher, targets)), strict=True
        ):
            p, y = score(z), score(other) if taught else label
            loss = (p - y) ** 2 if regression else -y * math.log(p) - (1 - y) * math.log(1 - p)
            expected += row_weights[row].item() * loss / 5
    criterion = Criterion(targets, row_weights, regression, rate)
    found = criterion(logits, teacher=teacher.requires_grad_() if taught else None)
    assert found.item() == pytest.approx(expected)
    assert not found.requires_grad


def test_the_criterion_takes_a_column_and_never_broadcasts():
    criterion, logits = Criterion(torch.ones(3), torch.rand(3)), torch.randn(3)
    assert criterion(logits[:, None]) == criterion(logits)
    with pytest.raises(ValueError, match=r"logits must be \[3\], got \[3, 3\]"):
        criterion(logits.expand(3, 3))
    with pytest.raises(ValueError, match=r"losses must be \[3\] or \[3, N\], got \[1\]"):
        criterion.mean(logits[:1])
    with pytest.raises(ValueError, match=r"weights must be \[3\], got \[3, 1\]"):
        Criterion(torch.ones(3), torch.ones(3, 1))


def test_the_odds_of_several_labels_are_not_shifted_alike():
    with pytest.raises(ValueError, match="negative_rate needs one label"):
        Criterion(torch.ones(3, 2), negative_rate=0.5)


def test_an_own_loss_compiles_whole():
    model, ids = Distilling([5, 4, 3]), torch.randint(3, (6, 3))
    criterion = Criterion(torch.randint(2, (6,)).float(), torch.rand(6), negative_rate=0.5)
    compiled = torch.compile(model.loss_with, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(criterion, ids), model.loss_with(criterion, ids))


def test_train_lowers_an_own_loss(tmp_path):
    data = [row | {"click": int(row["user"] < "u3")} for row in rows()]
    fit(data, tmp_path, Distilling, training={"epochs": 8})
    trained = load(tmp_path, model=Distilling)
    inputs = {name: torch.from_numpy(array) for name, array in trained.inputs(data).items()}
    pupil = trained.model.pupil_logits(inputs["ids"], inputs["values"])[:, 0]
    assert (pupil > 0).tolist() == [bool(row["click"]) for row in data]


def test_rows_of_no_weight_do_not_reach_an_own_loss(tmp_path):
    data = [row | {"w": n % 2} for n, row in enumerate(rows())]
    flipped = [row | {"click": row["click"] ^ (1 - row["w"])} for row in data]
    for name, source in (("first", data), ("second", flipped)):
        fit(source, tmp_path / name, Distilling, data={"weight": "w"})
    torch.testing.assert_close(weights(tmp_path / "first"), weights(tmp_path / "second"))


@pytest.mark.parametrize("base", [OfBlocks, Plain])
def test_a_loss_for_each_row_is_refused(base, tmp_path):
    class Unreduced(base):
        def loss_with(self, criterion, ids, values, dense):
            return (self(ids, values, dense) - criterion.targets) ** 2

    with pytest.raises(ValueError, match=r"Unreduced.loss_with must give one number .* got \[64\]"):
        fit(rows(), tmp_path, Unreduced)
