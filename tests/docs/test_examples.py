"""Every block of code in the README and the manual runs as it is written, in the order of its page."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest
import torch

from benchmarks.accuracy.ctr import SAMPLES
from benchmarks.figures import PAGES
from benchmarks.peers import MissingPeer, load
from fastctr.bench import _measure, _run
from fastctr.models.blocks import WithoutTables
from fastctr.training import export, train
from fastctr.training._engine.config import read_config

from . import commands
from .files import write_files, write_samples

pytestmark = pytest.mark.cpu_only

# The columns of clicks.csv, where a page needs others than these.
_USUAL_COLUMNS = ["site", "device", "click"]
_COLUMNS = {
    "daily-options.md": ["at", "user", "site", "cost", "click"],
    "own-model.md": ["user", "item", "click"],
    "serving.md": ["user", "item", "click"],
    "several-labels.md": ["site", "device", "click", "buy"],
}


def blocks(page):
    return re.findall(r"^```(python|sh|toml)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prepare(page, request):
    """What the page takes for granted."""
    write_files(_COLUMNS.get(page.name, _USUAL_COLUMNS))
    code = "".join(code for _, code in blocks(page))
    if "torchfm" in code or "make peers" in code:
        try:
            load("torchfm")
        except MissingPeer as error:
            pytest.skip(str(error))
    if "init_device_mesh" in code:
        request.getfixturevalue("process_group")
    if page.name == "accuracy.md":
        write_samples(SAMPLES)
    if page.name == "serving.md":
        export(train("clicks.csv", model="fm", label="click", out="run", epochs=1))


def check_readme(names):
    assert names["pooled"].shape == (64, 256)
    theirs = load("torchfm.layer").CompressedInteractionNetwork
    assert isinstance(names["model"].cin, theirs)
    assert type(names["model"].cin) is not theirs
    scores, on_site_a = pd.read_csv("scores.csv")["score"], pd.read_csv("new.csv")["site"] == "a"
    assert scores[on_site_a].min() > scores[~on_site_a].max()
    assert Path("run/model.onnx").exists()


def check_daily(names):
    results = json.loads(Path("run/metrics.json").read_text())
    assert results["valid"]["gauc"] > results["start"]["gauc"]
    written = pd.read_parquet("scores.parquet")
    assert written.drop(columns="score").to_dict("list") == {"request_id": [101, 102], "ad": ["a9", "a10"]}
    assert names["scores"] == pytest.approx(written["score"].to_numpy())
    assert names["scores"][0] > 2 * names["scores"][1]


def check_own_model(names):
    model = names["MyModel"]([5, 6, 7], num_dense=2, sparse=True)
    model(torch.tensor([[4, 5, 6]]), None, torch.ones(1, 2)).sum().backward()
    assert [p for p in model.parameters() if p.grad.is_sparse] == list(model.embedding_parameters())
    assert WithoutTables(names["MyModel"], [5, 6])(torch.ones(3, 2, 8), torch.ones(3, 2)).shape == (3,)
    distilling = names["Distilling"]([5, 6])
    assert distilling.loss_with(lambda logits, teacher=None: logits.sum(), torch.tensor([[1, 2]])).ndim == 0


_CHECKS = {"README.md": check_readme, "daily.md": check_daily, "own-model.md": check_own_model}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_measure, "_TURN", 0)
    monkeypatch.setattr(_run, "copy_bandwidth", lambda device, rounds: 1e10)
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    prepare(page, request)

    names = {"__name__": __name__}
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Path("config.toml").write_text(code)
            read_config("config.toml")
        else:
            for line in code.replace("\\\n", "").splitlines():
                commands.run(line)
    if page.name in _CHECKS:
        _CHECKS[page.name](names)
