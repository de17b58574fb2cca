"""Compile time grows with the source, however many array names trade places."""

import cProfile
import pstats

import gk
import numpy as np
import pytest


def rotation(count, in_a_loop, fresh):
    """Each turn moves every name along by one. With `fresh`, a new array enters at the end."""
    names = [f"a{k}" for k in range(count)]
    last = "a0 + a1" if fresh else "a0"
    lines = [
        *(f"{name} = x + {k}" for k, name in enumerate(names)),
        "for s in range(steps):",
        f"    {', '.join(names)} = {', '.join(names[1:])}, {last}",
        "    a0[:] = a0 + a1",
    ]
    head = "kernel f(z: f32[m, n], steps: int, out: mut f32[m]):\n"
    opening = "for i in parallel(m):" if in_a_loop else "for i in range(m):"
    lines = [opening, *(f"    {line}" for line in ("x = z[i]", *lines, "out[i] = sum(a0)"))]
    return head + "".join(f"    {line}\n" for line in lines)


def expected(count, steps, fresh):
    values = list(range(1, count + 1))
    for _ in range(steps):
        values = [*values[1:], values[0] + values[1] if fresh else values[0]]
        values[0] += values[1]
    return 4 * values[0]


def calls_to_compile(source):
    """Python's function calls, which unlike seconds do not depend on the machine's load."""
    with cProfile.Profile() as profile:
        kernel = gk.compile(source).f
        kernel.dump(np.ones((2, 4), np.float32), 2, np.ones(2, np.float32), target="cuda")
    return pstats.Stats(profile).total_calls


@pytest.mark.slow
@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_rotating_many_names_takes_time_in_step_with_their_number(in_a_loop, fresh, monkeypatch):
    monkeypatch.delenv("GK_VERIFY")
    calls_to_compile(rotation(3, in_a_loop, fresh))  # imports and parses what all programs need
    few, many = (calls_to_compile(rotation(n, in_a_loop, fresh)) for n in (20, 80))
    assert many < 6 * few


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_long_rotation_is_right(real_device, in_a_loop, fresh):
    kernel, out = gk.compile(rotation(13, in_a_loop, fresh), device=real_device).f, np.ones(2, "f4")
    kernel(np.ones((2, 4), np.float32), 15, out)
    assert out.tolist() == [expected(13, 15, fresh)] * 2
