"""Two ranks under torchrun against one process. As a module: one of the ranks."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastctr
from fastctr.cli import main
from fastctr.training import predict
from fastctr.training._commands import run

from .clicks import fit, rows, weights, write
from .own_models import Distilling, Plain

pytestmark = pytest.mark.cpu_only

# 320 training rows in batches of 29: the ranks' shares differ, and one's share of the last batch is empty.
TRAINING = {"batch_size": 29, "learning_rate": 0.01, "l2": 0.01, "clip_norm": 0.1, "device": "cpu"}
JOBS = {
    "dense": {"name": "DeepFM", "training": TRAINING},
    "sparse": {"name": "FFM", "model": {"sparse": True}, "training": TRAINING},
    "peers": {"name": "DNN", "pcrec": {"criterion": "l1"}, "training": TRAINING | {"pretrain_epochs": 1}},
    "own": {"name": Plain, "data": {"weight": "price", "negative_rate": 0.5}, "training": TRAINING},
    "own loss": {"name": Distilling, "data": {"weight": "price"}, "training": TRAINING},
    "online": {"training": TRAINING | {"online": True, "epochs": 1, "optimizer": "sgd"}},
}


def command(folder, out):
    return [
        "train",
        f"{folder}/log.csv",
        f"--out={folder}/{out}",
        "--model=fm",
        "--label=click",
        "--epochs=2",
        "--device=cpu",
    ]


def two_days(log, out):
    fit(log, out, training=TRAINING)
    later = [row | {"user": row["user"].upper()} for row in rows(seed=1)]
    return fit(later, out, init=out, training=TRAINING)


def rank(folder):
    run.draw_curves = lambda path, results: None
    assert main(command(folder, "command")) == 0
    number = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=number, world_size=2)
    results = {name: fit(folder / "log.csv", folder / name, **job) for name, job in JOBS.items()}
    with pytest.raises(ValueError, match="holds a model"):
        fit(folder / "log.csv", folder / "dense")
    with pytest.raises(ValueError, match="name a folder"):
        fit(folder / "log.csv", None)
    results["warm"] = two_days(folder / "log.csv", folder / "warm")
    (folder / f"{number}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    write(folder / "log.csv", rows())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(
            [str(Path(fastctr.__file__).parents[1]), str(Path(__file__).parents[2])]
        ),
    }
    torchrun = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    done = subprocess.run(
        [sys.executable, "-m", *torchrun, "-m", __name__, folder],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return folder, done


@pytest.mark.parametrize("name", [*JOBS, "warm"])
def test_two_ranks_match_one_process(name, ranks, clicks, tmp_path):
    folder, out = ranks[0], tmp_path / "one"
    expected = two_days(clicks, out) if name == "warm" else fit(clicks, out, **JOBS[name])
    torch.testing.assert_close(weights(folder / name), weights(tmp_path / "one"))
    first, second = (json.loads((folder / f"{number}.json").read_text())[name] for number in (0, 1))
    assert first == second
    assert first["history"][-1]["loss"] == pytest.approx(expected["history"][-1]["loss"])
    for split in {"test", "online"} & set(expected):
        assert first[split] == pytest.approx(expected[split], abs=1e-5)


def test_the_command_prints_once_and_its_model_loads_in_another_process(ranks, clicks, tmp_path):
    folder, done = ranks
    assert done.stdout.count("test: auc") == done.stderr.count("in 2 processes") == 1
    assert main(command(tmp_path, "one")) == 0
    assert predict(folder / "command", clicks) == pytest.approx(predict(tmp_path / "one", clicks))


if __name__ == "__main__":
    rank(Path(sys.argv[1]))
