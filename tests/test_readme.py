"""The README's examples run as they are written, and the manual's links lead somewhere."""

import random
import re
import shlex
from pathlib import Path

import pytest

from benchmarks.peers import MissingPeer, load
from fastctr.cli import main

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def example(language, word):
    blocks = re.findall(rf"```{language}\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    (block,) = [block for block in blocks if word in block]
    return block


def run(code):
    names = {}
    exec(code, names)
    return names


def test_the_accelerate_example():
    try:
        theirs = load("torchfm.layer").CompressedInteractionNetwork
    except MissingPeer as error:
        pytest.skip(str(error))
    cin = run(example("python", "accelerate"))["model"].cin
    assert isinstance(cin, theirs)
    assert type(cin) is not theirs


def test_the_layer_example():
    assert run(example("python", "fastctr.nn"))["pooled"].shape == (64, 256)


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    rows = [(rng.choice("abcd"), rng.choice("xyz")) for _ in range(200)]
    Path("clicks.csv").write_text("site,device,click\n" + "".join(f"{s},{d},{s == 'a'}\n" for s, d in rows))
    Path("new.csv").write_text("site,device\na,x\nb,x\n")
    for line in example("sh", "fastctr train").splitlines():
        assert main(shlex.split(line)[1:]) == 0
    header, clicked, ignored = Path("scores.csv").read_text().split()
    assert header == "score"
    assert float(clicked) > float(ignored)
    assert Path("run/model.onnx").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
