"""The emulator gives right answers for right kernels, and catches each fault planted in planted.cu."""

import ctypes
import platform
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p

import pytest
import torch

from .backend import Emulator

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="the emulator needs x86-64 Linux"
)


class Config(ctypes.Structure):
    _fields_ = (("grid", c_uint * 3), ("block", c_uint * 3), ("shared", c_size_t), ("stream", c_void_p))


@pytest.fixture(scope="module")
def emulator():
    emulator = Emulator("planted.so")
    library = emulator.library
    library.simt_stream.restype, library.run.restype = c_void_p, c_char_p
    library.simt_add_memory.argtypes = [c_void_p, c_size_t, c_size_t, c_size_t, ctypes.c_bool]
    library.run.argtypes = [c_char_p, c_void_p, c_int, c_void_p, c_void_p, c_int]
    with emulator.emulate("sm_80"):
        yield emulator


@pytest.fixture
def run(emulator):
    library = emulator.library

    def run(
        kernel, x, flaw=0, *, out=None, grid=(1,), block=(64,), shared=256, opt_in=0, gaps=(0, 0), stream=True
    ):
        out = torch.full_like(x, torch.nan) if out is None else out
        library.simt_forget_memory()
        library.simt_add_memory(x.data_ptr(), x.nbytes, *gaps, False)
        library.simt_add_memory(out.data_ptr(), out.nbytes, 0, 0, True)
        config = Config(
            (*grid, 1, 1)[:3], (*block, 1, 1)[:3], shared, library.simt_stream() if stream else None
        )
        complaint = library.run(
            kernel.encode(), ctypes.byref(config), opt_in, x.data_ptr(), out.data_ptr(), flaw
        )
        if complaint:
            raise RuntimeError(complaint.decode())
        return out

    return run


def values(count):
    return torch.randn(count, generator=torch.Generator().manual_seed(count))


def test_barriers_order_shared_memory(run):
    x = values(3 * 50)
    assert torch.equal(run("reverse", x, grid=(3,), block=(50,)), 2 * x.view(3, 50).flip(1).flatten())
    x = values(64)
    assert torch.equal(run("swap_neighbours", x), x.view(32, 2).flip(1).flatten())


def test_barriers_of_some_lanes_order_those_lanes_and_chain(run):
    x = values(32).view(2, 16)
    sums = x[:, :1] + x.flip(0)
    assert torch.equal(run("halves", x, block=(32,)), sums + sums[:, :1])


@pytest.mark.parametrize(("kernel", "threads"), [("diverge", 64), ("copy", 64), ("copy_vectors", 16)])
def test_kernels_pass_without_their_flaws(run, kernel, threads):
    assert torch.equal(run(kernel, values(64), block=(threads,)), values(64))


@pytest.mark.parametrize(
    ("kernel", "flaw", "threads", "complaint"),
    [
        ("reverse", 1, 64, "missing barrier"),
        ("reverse", 2, 64, "missing barrier"),  # __syncwarp, where two warps share data
        ("reverse", 3, 64, "missing barrier"),  # before a buffer is reused
        ("swap_neighbours", 1, 64, "missing barrier"),  # lockstep taken for granted
        ("halves", 1, 32, "missing barrier"),  # from a lane that the __syncwarp does not name
        ("halves", 2, 32, "missing barrier"),  # a link missing from a chain of them
        ("halves", 3, 32, "missing barrier"),  # before a buffer is reused
        ("halves", 4, 32, "missing barrier: a write"),  # after only some of the lanes that read
        ("diverge", 1, 64, "divergent barrier.*returned"),
        ("diverge", 2, 64, "divergent barrier.*waits at.*waits at"),
        ("diverge", 3, 64, "divergent barrier.*waits at.*waits at"),
        ("copy", 1, 64, "out of bounds: a read of 4 bytes at byte 256 "),
        ("copy", 2, 64, "out of bounds: a read of 4 bytes at byte -4 "),
        ("copy", 3, 1, "out of bounds: a write of 4 bytes at shared byte 4 of 4"),
        ("copy", 9, 1, "out of bounds: a write"),  # just below shared memory
        ("copy", 4, 64, "out of bounds: a write of 4 bytes at byte 256 "),
        ("copy", 5, 64, "a write to an input"),
        ("copy", 6, 64, "depends on the order"),
        ("copy", 7, 64, "out of bounds: index 2"),
        ("copy", 10, 64, "assertion failed: flaw != 10"),
        ("widen", 65, 64, "out of bounds: a read of 2 bytes at byte 256 "),
        ("copy_vectors", 1, 8, "misaligned access: 4 bytes past a multiple of 16"),
        ("copy_vectors", 2, 8, "misaligned access: 8 bytes past a multiple of 16"),
        ("copy_async", 1, 64, "misaligned async copy"),
    ],
)
def test_planted_fault(run, kernel, flaw, threads, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        run(kernel, values(64), flaw, block=(threads,), shared=4 * threads)


def test_a_fault_names_its_thread_line_and_kernel(run):
    with pytest.raises(
        RuntimeError, match=r"(?s)thread 63 of block \(0, 0, 0\).*planted.cu:\d+.*kernel.*copy"
    ):
        run("copy", values(64), 1)


def test_the_gap_between_samples_is_out_of_bounds(run):
    with pytest.raises(RuntimeError, match="out of bounds: a read of 4 bytes at byte 120 "):
        run("copy", values(64), gaps=(128, 120))


def test_a_binding_exposes_its_tensors_and_nothing_else(emulator):
    emulator.library.simt_forget_memory()
    x = values(64).view(8, 8)
    assert torch.equal(torch.ops.planted.copy(x, 64, 0, False)[0], x)
    for view, count, flaw, complaint in [
        (
            x[:4],
            32,
            1,
            "a read of 4 bytes at byte 128 ",
        ),  # exposed by the call before, and in the same storage
        (x[:, :6], 8, 0, "a read of 4 bytes at byte 24 "),
        (x, 64, 4, "a write of 4 bytes at byte 256 "),
        (x, 64, 5, "a write to an input"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            torch.ops.planted.copy(view, count, flaw, False)


def test_outputs_and_scratch_start_as_nan(emulator):
    x = values(64).view(8, 8)
    [half_written] = torch.ops.planted.copy(x, 32, 0, False)
    assert torch.equal(half_written[:4], x[:4])
    assert half_written[4:].isnan().all()
    assert torch.ops.planted.copy(x, 64, 0, True)[0].isnan().all()


def test_a_race_between_blocks(run):
    with pytest.raises(RuntimeError, match="depends on the order"):
        run("last_block_wins", values(64), grid=(2,))


def test_shared_memory_starts_as_nan(run):
    run("copy", values(64))
    assert run("copy", values(64), 8, out=torch.zeros(64)).isnan().all()


def test_an_async_copy_lands_at_its_wait(run):
    x = values(64)
    expected = x.view(16, 4).index_fill(1, torch.tensor(3), 0).flatten()
    assert torch.equal(run("copy_async", x, block=(16,)), expected)
    assert run("copy_async", x, 2, out=torch.zeros(64), block=(16,)).isnan().all()


def test_shuffles_and_atomics(run):
    x = values(192)
    torch.testing.assert_close(run("sum", x, out=torch.ones(1), grid=(3,))[0], 1 + x.sum())
    lane = torch.arange(32)
    picked, up, down, votes = run("shuffles", lane.float(), out=torch.empty(4, 32), block=(32,)).long()
    assert torch.equal(picked, lane // 8 * 8 + 3)
    assert torch.equal(up, torch.where(lane % 16 < 2, lane, lane - 2))
    assert torch.equal(down, torch.where(lane % 16 < 14, lane + 2, lane))
    assert torch.equal(votes, torch.where(lane < 8, 4, 12))


def product(run, kind, flaw=0):
    x = values(256 if kind == "tf32" else 512)
    return x, run(kind, x, flaw, out=torch.empty(16, 16), block=(32,), shared=1024)


@pytest.mark.parametrize("kind", ["float16", "bfloat16", "tf32"])
def test_mma(run, kind):
    x, out = product(run, kind)
    a, b = x.to(getattr(torch, kind, torch.float16)).float().view(2, 16, -1)  # TF32 has float16's precision
    torch.testing.assert_close(out, a @ b.T)


@pytest.mark.parametrize(
    ("flaw", "complaint"),
    [
        (1, "missing barrier"),
        (2, "divergent matrix instruction: lane 31 takes no part"),
        (3, "misaligned ldmatrix row: 8 bytes past"),
        (4, "ldmatrix from other than shared memory"),
        (5, "out of bounds: a read of 16 bytes at shared byte 1024"),
        (6, "missing barrier: a write"),
    ],
)
def test_planted_mma_fault(run, flaw, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        product(run, "float16", flaw)


def test_ldmatrix_and_movmatrix_transpose(run):
    x = values(256).bfloat16().view(4, 8, 8)
    out = run("transposes", x, out=x.new_empty(2, 4, 8, 8), block=(32,), shared=512)
    assert torch.equal(out, x.mT.expand_as(out))


def test_sm_75_has_tensor_cores_for_float16_only(run, emulator):
    with emulator.emulate("sm_75"):
        assert product(run, "float16")[1].isfinite().all()
        for kind in ("bfloat16", "tf32"):
            with pytest.raises(RuntimeError, match="need sm_80"):
                product(run, kind)


@pytest.mark.parametrize(
    "launch",
    [
        {"grid": (0,)},
        {"grid": (2**31,)},
        {"grid": (1, 65536)},
        {"block": (1025,)},
        {"block": (32, 33)},
        {"shared": (48 << 10) + 1},
        {"opt_in": (163 << 10) + 1},
    ],
    ids=str,
)
def test_launch_limits(run, launch):
    with pytest.raises(RuntimeError, match="launch limit"):
        run("copy", values(64), **launch)


def test_more_shared_memory_is_granted_for_one_kernel_on_one_device(run, emulator):
    x = values(64)
    assert torch.equal(run("diverge", x, shared=64 << 10, opt_in=64 << 10), x)
    with emulator.emulate("sm_90"), pytest.raises(RuntimeError, match="launch limit"):
        run("diverge", x, shared=64 << 10)


def test_the_default_stream_is_refused(run):
    with pytest.raises(RuntimeError, match="another stream"):
        run("copy", values(64), stream=False)


def test_launches_are_recorded(run, emulator):
    run("widen", values(64), block=(40,), shared=96)
    assert emulator.launches()["(anonymous namespace)::widen(float const*, float*, int)"] == (40, 96)
