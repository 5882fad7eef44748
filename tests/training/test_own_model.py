"""`train` on a class of the user's own."""

import enum
import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from fastctr import models
from fastctr.models.blocks import FieldEmbedding
from fastctr.training import evaluate, export, load, predict, train

from .clicks import fit, rows, weights
from .own_models import OfBlocks, Plain, TableForEachField
from .test_folder import interrupt

pytestmark = pytest.mark.usefixtures("clicks")


def with_lists(found):
    return [row | {"tags": f"a|{row['item']}", "vector": [row["price"], 0.5]} for row in found]


@pytest.mark.parametrize("kind", [OfBlocks, Plain])
def test_it_learns_stops_early_and_is_served(kind, tmp_path):
    data = with_lists(rows(1000))
    results = fit(data, tmp_path, kind, training={"epochs": 100, "patience": 2, "learning_rate": 0.02})
    assert results["model"] == kind.__name__
    assert results["test"]["auc"] > 0.9
    assert len(results["history"]) == results["best_epoch"] + 2 < 100

    trained = load(tmp_path, model=kind)
    assert type(trained.model) is kind
    assert ("dense" in trained.inputs(data)) == (kind is OfBlocks)
    assert evaluate(tmp_path, data, model=kind)["auc"] > 0.9
    (scores,) = onnxruntime.InferenceSession(export(tmp_path, model=kind)).run(None, trained.inputs(data))
    np.testing.assert_allclose(scores, predict(tmp_path, data, model=kind), rtol=1e-4)


@pytest.mark.parametrize("kind", [OfBlocks, Plain])
def test_with_only_the_label_named_it_starts_at_the_base_rate_and_may_end_as_the_constant(kind):
    data = [row | {"click": int(n % 20 == 0)} for n, row in enumerate(rows())]
    config = {"data": {"test_fraction": 0}, "training": {"epochs": 1, "table_learning_rate": 1e-9}}
    results = train(data, model=kind, label="click", valid=data, config=config, quiet=True)
    assert results["history"][0]["valid"]["calibration"] == pytest.approx(1, abs=0.2)
    contrary = [row | {"click": 1 - row["click"]} for row in rows()]
    results = fit(rows(), None, kind, valid=contrary, training={"batch_size": 8})
    assert results["best_epoch"] == 0
    assert np.ptp(predict(results, data, model=kind)) < 1e-6


def test_a_model_that_cannot_be_constant_keeps_its_best_epoch(tmp_path, caplog):
    data = [row | {"click": int(n % 20 == 0)} for n, row in enumerate(rows())]
    results = fit(data, tmp_path, TableForEachField, model={"width": 3}, training={"learning_rate": 1e-4})
    assert results["best_epoch"] > 0
    assert "cannot be made one" in caplog.text
    assert load(tmp_path, model=TableForEachField).model.tables[0].embedding_dim == 3


@pytest.mark.cpu_only
def test_it_resumes_to_the_same_weights(clicks, tmp_path, monkeypatch, capsys):
    fit(clicks, tmp_path / "unbroken", Plain)
    interrupt(monkeypatch, 1, clicks, tmp_path / "out", Plain)
    fit(clicks, tmp_path / "out", Plain, quiet=False)
    assert "resuming after 1 epochs" in capsys.readouterr().err
    torch.testing.assert_close(weights(tmp_path / "out"), weights(tmp_path / "unbroken"), rtol=0, atol=0)


def test_a_folder_names_no_code_and_takes_only_its_own_class(clicks, tmp_path):
    fit(clicks, tmp_path / "own", Plain)
    fit(clicks, tmp_path / "fm", models.FM)
    assert not any("own_models" in path.read_text() for path in tmp_path.rglob("*.json"))
    assert json.loads((tmp_path / "own/model/ctr.json").read_text())["options"] == {"width": 4}
    assert type(load(tmp_path / "fm").model) is type(load(tmp_path / "fm", model=models.FM).model)
    for folder, kind, message in [
        ("own", None, "pass the class as model=Plain"),
        ("own", OfBlocks, "your own class Plain, and not your own class OfBlocks"),
        ("own", type("Plain", (TableForEachField,), {}), "Plain has changed since it was trained"),
        ("fm", type("FM", (models.FM,), {}), "FM, and not your own class FM"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(tmp_path / folder, model=kind)


@pytest.mark.parametrize(
    "body",
    [
        "def factor(self): return {}",
        "@staticmethod\n def factor(): return {}",
        "@torch.no_grad()\n def factor(self): return {}",
        "def factor(self, x={}): return x",
        "X = {}\n def factor(self): return self.X",
    ],
)
def test_an_edited_class_is_another_job(body, clicks, tmp_path):
    def written_with(factor):
        names = {"Plain": Plain, "torch": torch, "__name__": "notebook"}
        forward = "def forward(self, *x): return self.factor() * Plain.forward(self, *x)"
        exec(f"class Mine(Plain):\n {forward}\n {body.format(factor)}", names)
        return names["Mine"]

    assert fit(clicks, tmp_path, written_with(2)) == fit(clicks, tmp_path, written_with(2))
    with pytest.raises(ValueError, match="differs in the model's code"):
        fit(clicks, tmp_path, written_with(3))


class Size(str, enum.Enum):
    SMALL = "small"


class AsPeopleWrite(nn.Module):
    def __init__(self, fields, widths={0: 4}, size=Size.SMALL):  # noqa: B006
        super().__init__()
        assert size is Size.SMALL
        self.embedding = FieldEmbedding(fields, widths[0])
        self.layers = nn.Sequential(nn.Flatten(), nn.LazyLinear(4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    def forward(self, ids, values, dense):
        return self.layers(self.embedding(ids, values)).squeeze()


def test_a_last_batch_or_a_request_of_one_row_suits_torchs_batch_norm_and_squeeze(tmp_path):
    fit(rows(401), tmp_path, AsPeopleWrite)
    fit(rows(401, seed=1), tmp_path, AsPeopleWrite, init=tmp_path)
    trained = load(tmp_path, model=AsPeopleWrite)
    assert trained.predict(rows(1)) == pytest.approx(trained.predict(rows(3))[:1])


class PassesOn(models.DeepFM):
    def __init__(self, fields, **options):
        super().__init__(fields, embed_dim=2, **options)


def test_a_subclass_that_passes_its_keywords_on_takes_dense_columns(tmp_path):
    fit(with_lists(rows()), tmp_path, PassesOn, model={"hidden": [4]})
    assert load(tmp_path, model=PassesOn).model.num_dense == 2


class Branches(Plain):
    def forward(self, ids, values, dense):
        logits = super().forward(ids, values, dense)
        return logits if ids.max() >= 0 else -logits


def test_a_class_that_torch_cannot_export_is_named(clicks, tmp_path):
    fit(clicks, tmp_path / "out", Branches)
    with pytest.raises(ValueError, match="torch cannot export Branches to ONNX: "):
        export(tmp_path / "out", model=Branches)
    assert not list((tmp_path / "out").glob("*onnx*"))


class Column(Plain):
    def forward(self, ids, values, dense):
        return super().forward(ids, values, dense)[:, None].expand(-1, 2)


class Unsaved(Plain):
    def __init__(self, fields):
        super().__init__(fields)
        self.factor = torch.randn(())

    def forward(self, ids, values, dense):
        return self.factor * super().forward(ids, values, dense)


class NoFields(Plain):
    def __init__(self):
        super().__init__([])


class IdsAlone(Plain):
    def forward(self, ids):
        return ids


class NeedsWidth(Plain):
    def __init__(self, fields, width):
        super().__init__(fields, width)


@pytest.mark.parametrize(
    ("kind", "tables", "message"),
    [
        (Column, {}, r"Column must give a logit for each row, \[256\], got \[256, 2\]"),
        (IdsAlone, {}, r"must have a method forward\(self, ids, values, dense\)"),
        (Unsaved, {}, "would give other scores once it is loaded"),
        (NoFields, {}, r"NoFields\(fields, \*\*{}\) failed"),
        (PassesOn, {"model": {"hiden": [2]}}, "unexpected keyword argument 'hiden'"),
        (NeedsWidth, {}, r"no default for width: give it under \[model\]"),
        (Plain, {"model": {"widht": 2}}, "did you mean width"),
        (Plain, {"model": {"activation": nn.Tanh}}, "activation must be made of numbers, strings"),
        (Plain, {"model": {"width": float("inf")}}, "width must be finite"),
        (OfBlocks, {"model": {"hidden": ["a"]}}, "hidden must be a list, each entry an integer"),
        (Plain, {"features": {"dense": ["price"]}}, "no argument num_dense"),
        (Plain, {"training": {"pretrain_epochs": 1}}, "which Plain cannot use"),
        (nn.Linear(1, 1), {}, "a subclass of torch.nn.Module, got a Linear"),
    ],
)
def test_a_class_that_will_not_do_is_told_why(kind, tables, message, clicks, tmp_path):
    with pytest.raises(ValueError, match=message):
        fit(clicks, tmp_path / "out", kind, **tables)
    assert not (tmp_path / "out").exists()
