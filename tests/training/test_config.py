"""The config, and what is said of a wrong one before any data is read."""

import numpy as np
import pytest

import fastctr
from fastctr.training import train
from fastctr.training._classes import check_options, defaults
from fastctr.training._engine.config import read_config

SUPPLIED = ["num_items", "neighbours"]


def test_a_file_and_a_dict_agree_and_arguments_win(tmp_path):
    path = tmp_path / "run.toml"
    path.write_text("\ufeff[training]\nseed = 3\nepochs = 7\nl2 = 1\n[model]\nhidden = [4, 2]\n[pcrec]\n")
    config = read_config(path, training={"seed": np.int64(5), "epochs": None})
    given = {"training": {"seed": 5, "epochs": 7, "l2": 1}, "model": {"hidden": (4, 2)}, "pcrec": {}}
    assert config == read_config(given) == read_config(config.tables())
    assert type(config.training.seed) is int
    assert config.pcrec is not None
    assert read_config(None).pcrec is None


def test_given_holds_what_the_user_gave_and_no_default():
    base = {"training": {"learning_rate": 0.5, "l2": 1}, "model": {"embed_dim": 2}}
    source = {"training": {"l2": 0.0}, "features": {"ignore": ("id",)}}
    config = read_config(source, base, training={"seed": np.int64(0), "epochs": None})
    assert config.given == {
        "data": {},
        "training": {"l2": 0.0, "seed": 0},
        "model": {},
        "features": {"ignore": ["id"]},
        "matching": {},
    }
    assert (config.training.learning_rate, config.training.l2, config.model) == (0.5, 0, {"embed_dim": 2})
    assert read_config({"pcrec": {}}).given["pcrec"] == {}
    assert "given" not in config.tables()
    with pytest.raises(ValueError, match=r"no table \[given\]"):
        read_config({"given": {}})


@pytest.mark.parametrize("name", fastctr.models.__all__)
def test_every_option_of_every_model_can_be_set(name):
    kind = getattr(fastctr.models, name)
    check_options(kind, defaults(kind), SUPPLIED)
    for key in defaults(kind):
        with pytest.raises(ValueError, match=rf"\[model\] {key} must be "):
            check_options(kind, {key: {"a": 1}}, SUPPLIED)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"trainig": {}}, r"no table \[trainig\]: did you mean training\?"),
        ({"epochs": 3}, "epochs outside its tables"),
        ({"training": {"learningrate": 1}}, "no key 'learningrate': did you mean learning_rate"),
        ({"training": {"epochs": "3"}}, "epochs must be an integer, got '3'"),
        ({"training": {"epochs": True}}, "epochs must be an integer, got True"),
        ({"training": {"epochs": 0}}, "epochs must be at least 1"),
        ({"training": {"l2": float("nan")}}, "l2 must be a finite number"),
        ({"training": {"online": "no"}}, "online must be true or false"),
        ({"training": {"optimizer": "lion"}}, "must be 'adam', 'adagrad' or 'sgd'"),
        ({"training": {"monitor": "f1"}}, "monitor must be one of auc, log_loss"),
        ({"training": {"device": "tpu"}}, "device must be cpu, cuda or cuda:N"),
        ({"training": {"device": "cuda:99"}}, "device cuda:99"),
        ({"training": {"online": True, "epochs": 3}}, "one pass"),
        ({"training": {"online": True}, "pcrec": {}}, "does not go with"),
        ({"pcrec": {"gamma": 0.1}}, 'gamma and percentile need method="parameter"'),
        ({"model": {"cin_sizes": [4]}}, "of DeepFM has no key 'cin_sizes': choose from embed_dim"),
        ({"model": {"hidden": 400}}, "hidden must be a list, got 400"),
        ({"model": {"hidden": [4, "2"]}}, "hidden must be a list, each entry an integer"),
        ({"model": {"hidden": object()}}, "hidden must be made of numbers"),
        ({"data": {"negative_rate": 0}}, "negative_rate must be above 0"),
        ({"data": {"negative_rate": 10}}, "negative_rate must be at most 1"),
        ({"data": {"negative_rate": 0.5, "regression": True}}, "a regression has no negatives"),
        ({"data": {"group": "user", "regression": True}}, "a regression has no gauc"),
        ({"data": {"time": "at", "split": "random"}}, "time holds out the latest rows"),
        ({"training": {"monitor": "gauc"}}, "monitor must be one of auc, log_loss"),
        ({"model": {"num_dense": 2}}, "no key 'num_dense'"),
        ({"features": {"mincount": 2}}, "did you mean min_count"),
        ({"features": {"ignore": "id"}}, "ignore must be a list"),
        ({"data": {"test_fraction": 1}}, "test_fraction must be below 1"),
        ({"data": {"test_fraction": -1}}, "test_fraction must be at least 0"),
        ({"data": {"user": "u"}}, "for matching models"),
    ],
)
def test_a_wrong_setting_is_named(config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "unread.csv", model="deepfm", out=tmp_path / "out", config=config)
    assert not list(tmp_path.iterdir())
