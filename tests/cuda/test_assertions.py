"""An index out of range trips a device assertion before anything follows it."""

import subprocess
import sys

import pytest
import torch

from fastctr import ops

pytestmark = pytest.mark.kernel

ROWS, FIELDS = 11, 3

# A failed assertion ends the process's use of the GPU, so each needs a process of its own.
SCRIPT = f"""
import sys, torch, fastctr
indices = {{"ids": torch.zeros(4, {FIELDS}).long().cuda(), "pairs": torch.zeros(2, 5).long().cuda()}}
indices[sys.argv[1]][-1, -1] = int(sys.argv[2])
fastctr.ops.field_aware_inner(torch.ones({ROWS}, {FIELDS}, 4).cuda(), **indices)
torch.cuda.synchronize()
"""


def message(name):
    return f"field_aware_inner: {name} must be in"


@pytest.mark.parametrize(("name", "bad"), [("ids", ROWS), ("pairs", -1)])
def test_on_a_gpu(backend, name, bad):
    if backend.name != "cuda":
        pytest.skip("needs a GPU, and --backend cuda")
    done = subprocess.run([sys.executable, "-c", SCRIPT, name, str(bad)], capture_output=True, text=True)
    assert done.returncode != 0
    assert message(name) in done.stdout + done.stderr
    assert "device-side assert" in done.stderr


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("name", "bad"), [("ids", ROWS), ("ids", -1), ("ids", 2**32), ("pairs", FIELDS), ("pairs", -1)]
)
def test_in_the_emulator(backend, name, bad, direction):
    """A read through the index would be another fault. No pair has the last field, whose id still counts."""
    if backend.name != "simt":
        pytest.skip("needs --backend simt")
    table = torch.ones(ROWS, FIELDS, 4, requires_grad=True)
    indices = {"ids": torch.zeros(100, FIELDS).long(), "pairs": torch.zeros(2, 5).long()}
    total = ops.field_aware_inner(table, **indices).sum()
    indices[name].data[-1, -1] = bad  # unseen by autograd, which has saved the tensor
    step = total.backward if direction == "backward" else lambda: ops.field_aware_inner(table, **indices)
    with pytest.raises(RuntimeError, match=f"assertion failed.*{message(name)}"):
        step()
