"""The ONNX file: what it holds, how it is checked, and what it replaces."""

import stat
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import fastctr
from fastctr.training import export, load
from fastctr.training._commands import export as _export

from .clicks import fit, rows, write


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("export")
    fit(write(root / "log.csv", rows()), root / "out", "DeepFM")
    return root


def with_small_scores(root):
    trained = load(root / "out", device="cpu")
    trained.model.linear.bias.data -= 20
    return trained


@pytest.fixture(scope="module")
def graph(root):
    """Of the model `with_small_scores`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_export, "load_for_one_call", lambda *_, **__: with_small_scores(root))
        return export(root / "out", root / "small.onnx")


def test_the_file_holds_no_local_path(graph):
    for text in (
        Path(fastctr.__file__).parent,
        Path(torch.__file__).parent,
        graph.parent,
        '.py"',
        "stack_trace",
    ):
        assert str(text).encode() not in graph.read_bytes()


def test_small_scores_keep_their_digits(root, graph):
    trained = with_small_scores(root)
    expected = trained.predict(root / "log.csv")
    session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
    assert expected.max() < 1e-5
    np.testing.assert_allclose(session.run(None, trained.inputs(root / "log.csv"))[0], expected, rtol=1e-4)


def test_the_check_sees_one_percent_of_a_small_score(root, graph):
    trained = with_small_scores(root)
    trained.model.linear.bias.data += 0.01
    with pytest.raises(ArithmeticError, match="onnxruntime's scores differ"):
        _export._check(trained, graph)


def test_an_export_keeps_permissions_and_leaves_no_stale_data(root, graph, tmp_path, monkeypatch):
    path, data = tmp_path / "served.onnx", tmp_path / "served.onnx.data"

    def export_and_list_modes(**saving):
        monkeypatch.setattr(
            _export, "_write", lambda _, staged: onnx.save(onnx.load(graph), staged, **saving)
        )
        export(root / "out", path)
        return {file: stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()}

    monkeypatch.setattr(_export, "load_for_one_call", lambda *_, **__: with_small_scores(root))
    external = {"save_as_external_data": True, "location": data.name, "size_threshold": 200}
    path.touch()
    path.chmod(0o640)
    assert export_and_list_modes(**external) == {path: 0o640, data: 0o640}
    data.chmod(0o600)
    assert export_and_list_modes(**external) == {path: 0o640, data: 0o600}
    assert export_and_list_modes() == {path: 0o640}
