"""docs/daily.md runs as it is written."""

import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from fastctr.cli import main

PAGE = Path(__file__).parents[1] / "docs/daily.md"


@pytest.mark.cpu_only
def test_two_days_from_files_to_a_scored_request(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if language == "python":
            exec(code, names)
        else:
            assert main(shlex.split(code.replace("\\\n", ""))[1:]) == 0

    results = json.loads(Path("run/metrics.json").read_text())
    assert results["valid"]["gauc"] > results["start"]["gauc"]
    written = pd.read_parquet("scores.parquet")
    assert written.drop(columns="score").to_dict("list") == {"request_id": [101, 102], "ad": ["a9", "a10"]}
    assert names["scores"] == pytest.approx(written["score"].to_numpy())
    assert names["scores"][0] > 2 * names["scores"][1]
