"""Resuming, and never losing a model."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch

from fastctr.models import FM
from fastctr.training import load
from fastctr.training._engine import loop as _loop
from fastctr.training._store.files import load_tree, save_tree
from fastctr.training._store.folder import Folder
from fastctr.training._tasks import task_class

from .clicks import fit, rows, weights, write


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def interrupt(monkeypatch, saves, *arguments, **keywords):
    """A run that is stopped just after that many checkpoints."""
    save, done = _loop.save_tree, []

    def save_then_stop(*both):
        done.append(save(*both))
        if len(done) == saves:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_loop, "save_tree", save_then_stop)
        with pytest.raises(KeyboardInterrupt):
            fit(*arguments, **keywords)


@pytest.mark.cpu_only
def test_a_kill_at_any_rename_leaves_a_whole_model_and_resumes_to_the_same(clicks, tmp_path, monkeypatch):
    out, moments, replace = tmp_path / "out", [], os.replace
    fit(clicks, out, "LR")
    earlier = weights(out)
    (out / "model.onnx").write_text("of the earlier model")

    def copy_then_replace(source, target):  # The copy is what a kill at this moment would leave.
        moments.append(shutil.copytree(out, tmp_path / f"moment{len(moments)}"))
        replace(source, target)

    job = {
        "name": "DeepFM",
        "model": {"dropout": 0.3, "batch_norm": True},
        "training": {"checkpoint_steps": 3},
    }
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_then_replace)
        results = fit(clicks, out, overwrite=True, **job)
    assert any(not (moment / "model").exists() for moment in moments)
    for moment in moments:
        found = load(moment).model.state_dict()
        assert same(found, earlier) or same(found, weights(out))
        assert fit(clicks, moment, overwrite=same(found, earlier), **job) == results
        assert same(weights(moment), weights(out))
        assert {path.name for path in moment.iterdir()} == {"model", "metrics.json"}


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("saves", "job"),
    [
        (7, {"pcrec": {}, "model": {"sparse": True}, "training": {"pretrain_epochs": 1}}),
        (4, {"training": {"precision": "float16", "plateau_factor": 0.5, "min_delta": 1, "epochs": 4}}),
        (2, {"training": {"online": True, "epochs": 1, "optimizer": "adagrad"}}),
    ],
)
def test_each_option_resumes_to_the_same(saves, job, clicks, tmp_path, monkeypatch, capsys):
    job = job | {"name": "DeepFM", "training": job["training"] | {"checkpoint_steps": 2}}
    results = fit(clicks, tmp_path / "whole", **job)
    interrupt(monkeypatch, saves, clicks, tmp_path / "cut", **job)
    assert fit(clicks, tmp_path / "cut", quiet=False, **job) == results
    assert same(weights(tmp_path / "cut"), weights(tmp_path / "whole"))
    assert "resuming after" in capsys.readouterr().err


def test_an_unfinished_run_takes_other_epochs_but_no_other_change(clicks, tmp_path, monkeypatch):
    out = tmp_path / "out"
    interrupt(monkeypatch, 2, clicks, out, training={"epochs": 50})
    with pytest.raises(ValueError, match="has not finished"):
        load(out)
    with pytest.raises(ValueError, match=r"unfinished run that differs in .*\[training\] l2"):
        fit(clicks, out, training={"l2": 0.1})
    assert len(fit(clicks, out, training={"epochs": 1})["history"]) == 2
    assert not (out / ".unfinished").exists()


def test_a_model_outlives_refused_and_failed_runs(clicks, tmp_path):
    out = tmp_path / "out"
    results, files = fit(clicks, out), sorted(out.rglob("*"))
    earlier = weights(out)
    assert fit(clicks, out) == results
    with pytest.raises(ValueError, match=r"differs in the model: .*--overwrite"):
        fit(clicks, out, "LR")
    with pytest.raises(ValueError, match="differs in the training data"):
        fit(write(clicks, rows(seed=1)), out)
    with pytest.raises(ValueError, match="no column 'clack'"):
        fit(clicks, out, overwrite=True, data={"label": "clack"})
    with pytest.raises(FloatingPointError, match="at epoch 1, batch 2"):
        fit(clicks, out, overwrite=True, training={"learning_rate": 1e30})
    with Folder(out).held(), pytest.raises(ValueError, match="another run is training"):
        fit(clicks, out, overwrite=True)
    assert sorted(out.rglob("*")) == files
    assert same(weights(out), earlier)


def test_files_of_others_are_left_alone(clicks, tmp_path):
    (tmp_path / "metrics.json").write_text("mine")
    with pytest.raises(ValueError, match=r"metrics\.json is in the way"):
        fit(clicks, tmp_path)
    (tmp_path / "model").mkdir()
    with pytest.raises(ValueError, match="is not a fastctr model"):
        fit(clicks, tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="is a file"):
        fit(clicks, clicks)
    assert (tmp_path / "metrics.json").read_text() == "mine"


def test_a_damaged_or_newer_folder_is_named_as_such(clicks, tmp_path):
    fit(clicks, tmp_path / "out")
    saved, manifest = tmp_path / "out/model/weights.safetensors", tmp_path / "out/model/model.json"
    saved.write_bytes(saved.read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"weights\.safetensors is damaged"):
        load(tmp_path / "out")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 4}))
    with pytest.raises(ValueError, match=r"has format 4.*upgrade fastctr"):
        load(tmp_path / "out")


def test_a_changed_default_never_makes_a_folder_differ(clicks, tmp_path, monkeypatch, capsys):
    results = fit(clicks, tmp_path / "out")
    interrupt(monkeypatch, 1, clicks, tmp_path / "cut")
    monkeypatch.setattr(task_class(FM), "base_config", lambda *_: {"training": {"patience": 9}})
    assert fit(clicks, tmp_path / "out", quiet=False) == results
    assert "already holds" in capsys.readouterr().err
    assert fit(clicks, tmp_path / "cut", quiet=False) == results
    assert "resuming after" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"differs in \[pcrec\]: "):
        fit(clicks, tmp_path / "out", pcrec={})


def test_reporting_a_finished_model_keeps_the_run_that_is_to_replace_it(clicks, tmp_path, monkeypatch):
    out = tmp_path / "out"
    fit(clicks, out)
    interrupt(monkeypatch, 1, clicks, out, overwrite=True, training={"epochs": 9})
    fit(clicks, out)
    assert Folder(out).checkpoint("main").exists()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


def empty(path):
    path.write_bytes(b"")


def make_a_list(path):
    path.write_text("[]")


@pytest.mark.parametrize("spoil", [flip_a_bit, empty, make_a_list, Path.unlink])
def test_each_damaged_file_of_a_model_is_named(spoil, clicks, tmp_path):
    out = tmp_path / "out"
    fit(clicks, out, "LR")
    files = [path for path in (out / "model").rglob("*") if path.is_file()]
    assert len(files) >= 4
    for path in files:
        content = path.read_bytes()
        spoil(path)
        with pytest.raises(ValueError, match=f"^{re.escape(str(path))} is damaged"):
            load(out)
        with pytest.raises(ValueError, match=f"{path.name} is damaged.*--overwrite"):
            fit(clicks, out, "LR")
        path.write_bytes(content)
    spoil(out / "model/model.json")
    fit(clicks, out, "LR", overwrite=True)
    load(out)


def test_an_edited_manifest_is_damaged_but_a_reformatted_one_is_not(clicks, tmp_path):
    fit(clicks, tmp_path / "out", "LR")
    path = tmp_path / "out/model/model.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest, sort_keys=True))
    load(tmp_path / "out")
    for key in manifest:
        for edited in (manifest | {key: [1]}, {other: manifest[other] for other in manifest if other != key}):
            path.write_text(json.dumps(edited))
            with pytest.raises(ValueError, match=r"model\.json is damaged"):
                load(tmp_path / "out")


@pytest.mark.parametrize("spoil", [flip_a_bit, make_a_list])
@pytest.mark.parametrize("pattern", ["main.safetensors", "job.json", "data/train/*"])
def test_overwrite_gets_past_a_damaged_run(pattern, spoil, clicks, tmp_path, monkeypatch, capsys):
    out = tmp_path / "out"
    interrupt(monkeypatch, 1, clicks, out)
    spoil(path := max((out / ".unfinished/run").glob(pattern)))
    with pytest.raises(ValueError, match=f"{path.name} is damaged.*--overwrite"):
        fit(clicks, out)
    assert fit(clicks, out, overwrite=True, quiet=False) == fit(clicks, tmp_path / "whole")
    assert f"starting afresh, since {path} is damaged" in capsys.readouterr().err


def test_a_checkpoints_checksum_covers_its_numbers_and_tensors_of_any_layout(tmp_path):
    path, table = tmp_path / "tree", torch.rand(3, 4)
    tree = {"step": 17, 0: [table.T, table[1:2, 1], torch.tensor(2.0).bfloat16(), torch.zeros(0, 3)]}
    save_tree(path, tree)
    torch.testing.assert_close(load_tree(path), tree)
    path.write_bytes(path.read_bytes().replace(b", 17]", b", 18]"))
    with pytest.raises(ValueError, match="tree is damaged"):
        load_tree(path)


def test_overwrite_removes_the_earlier_models_onnx_data_but_not_another_programs_model(clicks, tmp_path):
    out = tmp_path / "out"
    fit(clicks, out, "LR")
    for name in ("model.onnx", "model.onnx.data"):
        (out / name).write_text("of the earlier model")
    fit(clicks, out, overwrite=True)
    assert {path.name for path in out.iterdir()} == {"model", "metrics.json"}
    (tmp_path / "model").mkdir()
    (tmp_path / "model/model.json").write_text('{"format": "layers-model"}')
    with pytest.raises(ValueError, match="is not a fastctr model"):
        fit(clicks, tmp_path, overwrite=True)
