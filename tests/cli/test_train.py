"""train, evaluate, predict and export on the command line."""

import json
import sys

import pytest

from fastctr.cli import _parser, main
from tests.support.probes import run_python
from tests.training.clicks import rows, write


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "log.csv", rows())
    (tmp_path / "broken.toml").write_text("[training\n")


def test_from_a_file_to_scores(tmp_path, capsys):
    write(tmp_path / "test.csv", rows(50, seed=1))
    (tmp_path / "run.toml").write_text("[model]\nhidden = [8]\n[training]\nepochs = 9\n")
    command = (
        "train log.csv --model deepFM --label click --test test.csv --epochs 2 --config run.toml --out out"
    )
    assert main(command.split()) == 0
    printed, results = capsys.readouterr(), json.loads((tmp_path / "out/metrics.json").read_text())
    assert f"test: auc {results['test']['auc']:.4f}" in printed.out
    assert all(text in printed.err for text in ("categorical", "train: 360 rows", "epoch 2: loss"))
    assert len(results["history"]) == 2

    assert main(["evaluate", "out", "test.csv"]) == 0
    assert json.loads(capsys.readouterr().out) == results["test"]

    (tmp_path / "titled.csv").write_text("a,b,c,d\n" + (tmp_path / "test.csv").read_text())
    (tmp_path / "read.toml").write_text("[data]\nskip = 1\n")
    assert main(["predict", "out", "titled.csv", "--config", "read.toml", "--out", "new/scores.csv"]) == 0
    header, *scores = (tmp_path / "new/scores.csv").read_text().splitlines()
    assert (header, len(scores)) == ("score", 50)


def test_set_wins_over_the_file_and_a_flag_over_both(tmp_path):
    (tmp_path / "run.toml").write_text("[training]\nepochs = 9\nlearning_rate = 1.0\n")
    settings = "training.learning_rate=0.01 training.epochs=5 data.label=click model.hidden=[4,2]"
    settings += " features.hashed.user=3 features.hashed.item=2"
    command = "train log.csv log.csv --model dnn --config run.toml --epochs 1 --out out"
    assert main([*command.split(), *(f"--set={each}" for each in settings.split())]) == 0
    config = json.loads((tmp_path / "out/model/model.json").read_text())["config"]
    assert (config["training"]["learning_rate"], config["training"]["epochs"]) == (0.01, 1)
    assert (config["model"], config["features"]) == ({"hidden": [4, 2]}, {"hashed": {"user": 3, "item": 2}})


def test_a_class_of_ones_own_is_named_by_its_module(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_fm.py").write_text("from fastctr.models import FM\n\n\nclass Mine(FM): ...\n")
    command = "train log.csv --model my_fm:Mine --label click --epochs 1 --out out"
    assert main(command.split()) == 0
    assert main(["evaluate", "out", "log.csv"]) == 2
    assert "--model your_module:Mine" in capsys.readouterr().err
    assert main(["evaluate", "out", "log.csv", "--model", "my_fm:Mine", "--group", "user"]) == 0
    assert "gauc" in json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("command", ["", "train", "evaluate", "predict", "recommend", "export", "bench"])
def test_help_ends_in_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    examples = capsys.readouterr().out.partition("example:\n")[2].splitlines()
    assert examples
    for example in examples:
        assert _parser().parse_args(example.split()[1:]).command.startswith(command)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train log.csv --model depfm --out out", "did you mean deepfm?"),
        ("train absent.csv --model fm --out out", "there is no file absent.csv"),
        ("train log.csv --model fm --out out", "name the label"),
        ("train log.csv --model fm --label click --config broken.toml --out out", "not valid TOML"),
        ("train log.csv --model fm --label click --config absent.toml --out out", "absent.toml"),
        ("train log.csv --model fm --label click --seed -1 --out out", "seed must be at least 0"),
        ("train log.csv --model fm --label click --set epochs=3 --out out", "--set takes TABLE.KEY=VALUE"),
        ("train log.csv --model fm --label click --set training.epoch=3 --out out", "did you mean epochs?"),
        ("train log.csv --model fm --label click --set trainig.epochs=3 --out out", "did you mean training?"),
        ("train log.csv --model fm --label click --init absent --out out", "absent holds no model"),
        ("train log.csv --model absent:Mine --label click --out out", "No module named 'absent'"),
        ("evaluate out log.csv", "out holds no model"),
        ("predict out log.csv --out log.csv", "log.csv is the data"),
        ("predict out log.csv --out .", "name a file to write"),
        ("export out", "out holds no model"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(command, message, tmp_path, capsys):
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"fastctr {command.split()[0]}: error: ")
    assert message in line
    assert {path.name for path in tmp_path.iterdir()} == {"log.csv", "broken.toml"}


@pytest.mark.parametrize(
    "command",
    [
        "train log.csv --model fm --out out",
        "evaluate out log.csv",
        "predict out log.csv --out s",
        "export out",
    ],
)
def test_a_missing_extra_is_named(command, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert main(command.split()) == 2
    assert "train extra: pip install pyarrow\n" in capsys.readouterr().err


def test_the_commands_import_no_extra_until_they_run():
    loaded = run_python(
        "import sys, fastctr.cli; from fastctr.training import *; print(*sys.modules)"
    ).split()
    assert not {"pyarrow", "matplotlib", "onnx", "pandas", "pydantic", "safetensors"} & set(loaded)
