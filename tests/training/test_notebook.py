"""Training with no folder, and what a loaded model shows and offers."""

import json
import shutil
from pathlib import Path

import pytest

from fastctr.training import load, predict, train
from tests.support.probes import run_python

from .clicks import rows

pytestmark = pytest.mark.usefixtures("clicks")


def test_the_results_stand_for_a_folder_that_can_be_kept(tmp_path, monkeypatch):
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    results = train(rows(), model="fm", label="click", epochs=1, quiet=True)
    assert not list(Path().iterdir())
    assert json.loads(json.dumps(results)) == json.loads((results.folder / "metrics.json").read_text())
    assert load(results).results == results
    shutil.copytree(results, "kept")
    assert predict("kept", rows()).tolist() == predict(results, rows()).tolist()


def test_the_temporary_folder_goes_when_python_exits():
    code = "from fastctr.training._commands.train import _temporary_folder as f; p = f(); p.mkdir(); print(p)"
    assert not Path(run_python(code).strip()).parent.exists()


def test_a_loaded_model_prints_a_summary_and_names_what_its_family_lacks():
    results = train(rows(), model="fm", label="click", epochs=1, quiet=True, device="cpu")
    ctr = load(results, device="cpu")
    size = sum(parameter.numel() for parameter in ctr.model.parameters())
    first, valid, test, *columns = repr(ctr).splitlines()
    assert first == f"FM, a CTR model of {size:,} parameters, on cpu"
    assert valid.startswith("valid: auc")
    assert test.startswith(f"test: auc {results['test']['auc']:.4f}")
    assert "\n".join(columns) == ctr.encoder.describe()
    with pytest.raises(ValueError, match=r"FM is a CTR model.* recommend needs a matching model"):
        ctr.recommend()

    matching = load(train(rows(12), model="gmf", user="user", item="item", epochs=1, quiet=True))
    assert str(matching).endswith(f"{len(matching.users)} users and {len(matching.items)} items")
    assert not hasattr(matching, "encoder")
    with pytest.raises(ValueError, match="inputs needs a CTR model"):
        matching.inputs(rows())
