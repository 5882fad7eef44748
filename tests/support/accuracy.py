"""The accuracy that every op promises.

float64 agrees with the reference element by element. In another dtype each result and gradient is, by norm,
no further from the float64 reference than twice the reference run in that dtype, or than a floor: 8 eps in
float32, 1 eps in 16 bits and in TF32.
"""

from contextlib import nullcontext, suppress
from functools import cache, partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .case import draw

_FLOOR = {torch.float32: 8 * 2**-23, torch.float16: 2**-10, torch.bfloat16: 2**-7}
_TF32_FLOOR = 2**-10
_FLOAT64_TOLERANCE = 1e-12

# A ratio of rounding errors says nothing over a few numbers, so tiny tensors are judged over several draws.
_ENOUGH_NUMBERS, _MAX_DRAWS = 16, 8

# The few elements of a bias's gradient can share one rounding error, which is all there is where its terms
# cancel. If such a tensor misses, the same bound is applied over many draws, the first included.
_FEW_NUMBERS, _MANY_DRAWS = 300, 48
_MOST_DRAWN = 600_000  # input elements over all those draws, so that a large case fails soon

_aten = torch.ops.aten


class _MissedOverFewNumbers(AssertionError):
    pass


def round_to_tf32(tensor):
    return ((tensor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)


class _Tf32Products(TorchDispatchMode):
    """Matrix products as a GPU does them under TF32, forward and backward."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (_aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm):
            args = (*args[:-2], *map(round_to_tf32, args[-2:]))
        return function(*args, **kwargs or {})


def _stack(runs):
    return {name: torch.stack([run[name] for run in runs]).cpu() for name in runs[0]}


class Judge:
    """Holds runs of `cases`, which differ only in their values, against the reference on the CPU."""

    def __init__(self, *cases):
        self.cases = [case.to("cpu") for case in cases]
        self.dtype = next(iter(cases[0].grads.values())).dtype
        self.exact = self._reference(torch.float64)
        self.rounded = cache(lambda tf32: self._reference(self.dtype, tf32))

    def _reference(self, dtype, tf32=False):
        with _Tf32Products() if tf32 else nullcontext():
            return _stack([case.to(dtype).run(case.row.reference) for case in self.cases])

    def check(self, *runs, tf32=False, label=""):
        for name, found in _stack(runs).items():
            exact, what = self.exact[name], f"{name} ({label})" if label else name
            assert (found.shape, found.dtype) == (exact.shape, self.dtype), what
            if self.dtype == torch.float64:
                assert_agree({what: found}, {what: exact})
                continue
            error, size = float((found.double() - exact).norm()), float(exact.norm())
            floor = (_TF32_FLOOR if tf32 else _FLOOR[self.dtype]) * size
            if error <= floor:
                continue
            own = float((self.rounded(tf32)[name].double() - exact).norm())
            if not error <= 2 * own < float("inf"):
                raise (_MissedOverFewNumbers if found[0].numel() <= _FEW_NUMBERS else AssertionError)(
                    f"{what} is off by {error:.3g} in a norm of {size:.3g}: "
                    f"the floor is {floor:.3g}, and the reference is off by {own:.3g}"
                )


def assert_agree(found, expected):
    """Element by element, for dicts or sequences of float64 tensors."""
    if not isinstance(found, dict):
        found, expected = dict(enumerate(found)), dict(enumerate(expected))
    assert found.keys() == expected.keys()
    for name, exact in expected.items():
        scale = float(exact.detach().abs().max()) if exact.numel() else 0.0
        torch.testing.assert_close(
            found[name], exact, rtol=0, atol=_FLOAT64_TOLERANCE * scale, msg=lambda m, n=name: f"{n}: {m}"
        )


def draw_for(backend, row, config, dtype):
    """A case on the backend's device that suits all of its variants."""
    return draw(row, config, dtype, backend.device, backend.coarsest(dtype))


def draw_enough(backend, row, config, dtype):
    first = draw_for(backend, row, config, dtype)
    fewest = min((t.numel() for t in (first.inputs | first.grads).values() if t.numel()), default=1)
    draws = 1 if dtype == torch.float64 else min(_MAX_DRAWS, -(-_ENOUGH_NUMBERS // fewest))
    return [first, *(draw_for(backend, row, config, dtype) for _ in range(draws - 1))]


def over_enough_draws(check, draw_cases):
    """Calls `check` on the list that `draw_cases` gives, and on a longer one if chance may have failed it."""
    cases = draw_cases()
    with suppress(_MissedOverFewNumbers):
        return check(cases)
    size = sum(tensor.numel() for tensor in cases[0].inputs.values())
    while len(cases) < min(_MANY_DRAWS, _MOST_DRAWN // size):
        cases += draw_cases()
    return check(cases)


def check_shape(backend, row, config, dtype, change=lambda _, tensor: tensor):
    """`check_kernels` on random cases, with `change(name, tensor)` for each of their tensors."""
    over_enough_draws(
        partial(check_kernels, backend),
        lambda: [case.map(change) for case in draw_enough(backend, row, config, dtype)],
    )


def check_kernels(backend, cases):
    """Every variant of the kernels is accurate on `cases`, gives contiguous results and spares its inputs."""
    judge = Judge(*cases)
    before = [case.map(lambda _, tensor: tensor.clone()) for case in cases]
    for variant in backend.variants(judge.dtype):
        with variant.active():
            runs = [case.run(case.row.op) for case in cases]
        judge.check(*runs, tf32=variant.tf32, label=str(variant))
        assert all(runs[0][name].is_contiguous() for name in cases[0].grads)
    for case, copy in zip(cases, before, strict=True):
        assert_same_bits(case.inputs | case.grads, copy.inputs | copy.grads, "after the call")


def assert_same_bits(found, expected, label):
    assert found.keys() == expected.keys()
    for name in expected:
        assert torch.equal(found[name], expected[name]), f"{name} differs ({label})"
