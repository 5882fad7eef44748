import pytest

from fastctr.bench._report import figure, setting, text_case


def result(forward, step, peak):
    return {"forward_seconds": forward, "step_seconds": step, "peak_bytes": peak}


def test_the_text_derives_each_column():
    contenders = {"fastctr": result(1e-3, 4e-3, 2e6), "usual": result(25e-3, 10e-3, 3e9), "tuned": None}
    case = {"op": "op", "shape": "1x2", "right": True, "error": 1e-7, "contenders": contenders}
    lines = text_case(case | {"bytes": 8e6, "flops": 2e8, "floor_seconds": 2e-3}).splitlines()
    assert [" ".join(line.split()) for line in lines] == [
        "op 1x2 (error 1e-07)",
        "forward ms step ms peak MB GB/s GFLOP/s x floor",
        "fastctr 1.00 4.00 2.00 2.00 50.0 2.00",
        "usual 25.0 25x 10.0 2.5x 3000 0.800 20.0 5.00",
        "tuned out of memory",
    ]


@pytest.mark.parametrize(
    ("value", "text"), [(0, "0.00"), (0.012345, "0.0123"), (9.996, "10.0"), (12345.6, "12346")]
)
def test_figure(value, text):
    assert figure(value) == text


@pytest.mark.parametrize(("tf32", "words"), [(True, "TF32 allowed"), (False, "no TF32")])
def test_a_gpus_setting_names_its_precision(tf32, words):
    machine = {"processor": "GPU", "device": "cuda", "threads": 1, "dtype": "float32", "torch": "2.13"}
    assert setting(machine | {"tf32": tf32}) == f"GPU, {words}, float32, torch 2.13"
