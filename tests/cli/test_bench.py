import dataclasses
import json
import subprocess
import sys

import pytest
import torch

import fastctr
from fastctr._catalog import CATALOG
from fastctr.bench import _measure, _run
from fastctr.cli import _bench, main
from fastctr.ops._precision import conv_tf32, matmul_tf32
from tests.support.backend import allow_tf32

TINY = ["--quick", "--batch", "6", "--fields", "4", "--dim", "3"]
ALL_TINY = [*TINY, "--features", "12", "--rows", "20"]


@pytest.fixture(autouse=True)
def _short_measurements(monkeypatch):
    monkeypatch.setattr(_measure, "_TURN", 0)
    monkeypatch.setattr(_run, "copy_bandwidth", lambda device, rounds: 1e10)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_every_op_is_checked_measured_and_shown_again_from_its_json(tmp_path, capsys):
    saved = tmp_path / "new" / "results.json"
    assert main(["bench", *ALL_TINY, "--threads", "1", "--json", str(saved)]) == 0
    text, progress = capsys.readouterr()
    assert max(map(len, text.splitlines())) <= 100
    assert f"[{len(CATALOG)}/{len(CATALOG)}]" in progress

    report = json.loads(saved.read_text())
    assert report["machine"]["threads"] == 1
    assert [case["op"] for case in report["cases"]] == list(CATALOG)
    for case in report["cases"]:
        assert case["right"]
        assert case["config"]["batch"] == 6
        assert list(case["contenders"]) == ["fastctr", "usual", *["tuned"] * bool(CATALOG[case["op"]].tuned)]
        assert all(value > 0 for result in case["contenders"].values() for value in result.values())

    assert main(["bench", "--load", str(saved)]) == 0
    assert capsys.readouterr().out == text
    assert main(["bench", "--load", str(saved), "--markdown"]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert len(rows) == 2 + len(CATALOG)
    assert len({row.count("|") for row in rows}) == 1


@pytest.mark.parametrize(
    "arguments",
    [
        "pairwise_attention --return-weights true --scale true",
        "field_aware_inner --rows 20 --split true --values true --mixed true",
        "pairwise_bilinear --kernel diagonal",
    ],
)
def test_options(arguments, capsys):
    assert main(["bench", *arguments.split(), *TINY]) == 0
    assert "tuned" in capsys.readouterr().out


def test_the_chart_is_redrawn_the_same_from_json(tmp_path):
    pytest.importorskip("matplotlib")
    saved, first, second = (tmp_path / name for name in ("r.json", "first.png", "second.png"))
    assert main(["bench", "cin", *TINY, "--json", str(saved), "--chart", str(first)]) == 0
    assert main(["bench", "--load", str(saved), "--chart", str(second)]) == 0
    assert first.read_bytes().startswith(b"\x89PNG")
    assert first.read_bytes() == second.read_bytes()


def test_compile_adds_each_rival_and_never_the_op(monkeypatch, capsys):
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: compiled.append(function) or function)
    assert main(["bench", "pairwise_inner", *TINY, "--compile"]) == 0
    assert compiled == [CATALOG["pairwise_inner"].usual, CATALOG["pairwise_inner"].tuned]
    assert "compiled tuned" in capsys.readouterr().out


def test_a_wrong_op_fails_and_is_not_timed(monkeypatch, capsys):
    monkeypatch.setattr(fastctr.ops, "bi_interaction", lambda x: x.sum(1))
    assert main(["bench", "bi_interaction", "pairwise_inner", *TINY]) == 1
    text, errors = capsys.readouterr()
    assert "WRONG" in text
    assert text.count("step ms") == 1
    assert "wrong results from bi_interaction 6x4x3\n" in errors


def test_a_rival_out_of_memory_is_reported(monkeypatch, capsys):
    greedy = dataclasses.replace(CATALOG["pairwise_inner"], usual=lambda x, diagonal: torch.empty(2**55))
    monkeypatch.setitem(CATALOG, "pairwise_inner", greedy)
    assert main(["bench", "pairwise_inner", *TINY]) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.startswith("  ")}
    assert "out of memory" in lines["usual"]
    assert "out of memory" not in lines["tuned"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cinn", "there is no op 'cinn'; the ops are bi_interaction, "),
        ("--batch 0", "--batch of bi_interaction must be a positive integer, got '0'"),
        ("cin --layers 8-8", "--layers of cin must be positive integers separated by commas"),
        ("cin --activation tanh", "must be relu or none, got 'tanh'"),
        ("cin --layers 3,3 --split-half true", "even number of maps"),
        ("bi_interaction --width 8", "--width does not apply to bi_interaction"),
        ("bi_interaction --batch 10000000000000", "does not fit in memory"),
        ("--threads 0", "--threads must be at least 1"),
        ("--json .", "is a folder"),
        ("--load missing.json", "missing.json"),
        ("--load other.json", "other.json is not a report"),
        ("cin --load other.json", "takes no ops"),
    ],
)
def test_bad_input_is_named(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("[]")
    assert main(["bench", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_cuda_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "--device", "cuda"]) == 2
    assert "sees no GPU" in capsys.readouterr().err


def test_only_the_chart_needs_the_extra(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["bench", "--chart", str(tmp_path / "chart.png")]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err
    assert main(["bench", "bi_interaction", *TINY]) == 0


def test_python_dash_m_passes_the_status_on():
    done = subprocess.run(
        [sys.executable, "-m", "fastctr", "bench", "nothing"], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "there is no op 'nothing'" in done.stderr


@pytest.mark.parametrize(
    ("options", "scales", "switched_on"),
    [("", [8, 32], True), ("--no-compile --no-graphs --no-tf32 --batch-factor 2", [2], False)],
)
def test_cuda_has_defaults_of_its_own(monkeypatch, options, scales, switched_on):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(_bench, "build_info", lambda: {"cuda": True})
    monkeypatch.setattr(_bench, "_measure", lambda *given, show: asked.extend(given) or ({}, []))
    with allow_tf32(not switched_on):
        assert main(["bench", "cin", "--quick", "--device", "cuda", *options.split()]) == 0
        assert matmul_tf32() is conv_tf32() is switched_on
    cases, settings = asked
    assert [case.config["batch"] for case in cases] == [
        n * CATALOG["cin"].configs[0]["batch"] for n in scales
    ]
    assert settings.compile is settings.graphs is settings.tf32 is switched_on


def test_replays_are_timed_and_a_rival_that_cannot_be_captured_is_named(monkeypatch, capsys):
    replayed = []

    def as_graph(call):
        return (lambda: replayed.append(call)) if CATALOG["cross"].op in (call.func, *call.args) else None

    monkeypatch.setattr(_run, "as_graph", as_graph)
    settings = _run.Settings(torch.device("cpu"), torch.float32, compile=False, rounds=1, graphs=True)
    monkeypatch.setattr(_bench, "_settings", lambda _: settings)
    assert main(["bench", "cross", "--quick", "--batch", "6", "--features", "12"]) == 0
    text = capsys.readouterr().out
    assert len({id(call) for call in replayed}) == 2  # the step and the forward
    assert "graph replays" in text
    assert "usual could not be captured" in text
    assert "fastctr could not be captured" not in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--batch-factor 0", "--batch-factor must be at least 1"),
        ("--graphs", "--graphs needs --device cuda"),
        ("--tf32", "--tf32 needs --device cuda"),
    ],
)
def test_bad_gpu_options_are_named(capsys, options, message):
    assert main(["bench", *options.split()]) != 0
    assert message in capsys.readouterr().err


def test_it_prints_the_routes_taken(capsys):
    assert main(["bench", "graph_propagate", "bi_interaction", *TINY]) == 0
    cases = {text.split()[0]: text for text in capsys.readouterr().out.strip().split("\n\n")}
    assert "\n  route by_samples\n" in cases["graph_propagate"]
    assert "route" not in cases["bi_interaction"]
