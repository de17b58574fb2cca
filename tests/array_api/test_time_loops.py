"""A time loop with no `gk.eval` settles on a few kernels, however long it runs."""

import gk
import gk.array_api as xp
import numpy as np
import pytest
from gk.runtime.lazy import cuts, kernel_text, pending, plans
from harness import assert_same

DT = 0.002


def lorenz(x, y, z):
    return 10 * (y - x), x * (28 - z) - y, x * y - 2.5 * z


def euler(ns, x, y, z):
    return x + DT * (10 * (y - x)), y + DT * (x * (28 - z) - y), z + DT * (x * y - 2.5 * z)


def euler_with_named_slopes(ns, x, y, z):
    dx, dy, dz = lorenz(x, y, z)
    x = x + DT * dx
    y = y + DT * dy
    z = z + DT * dz
    return x, y, z


def euler_in_place(ns, x, y, z):
    dx, dy, dz = lorenz(x, y, z)
    x += DT * dx
    y += DT * dy
    z += DT * dz
    return x, y, z


def leapfrog(ns, x, v, t):
    v = v - DT / 2 * x
    x = x + DT * v
    return x, v - DT / 2 * x, t + DT


def one_array(ns, x, y, z):
    return 3.5 * x * (1 - x), y, z


def recurrence(ns, a, b, c):
    return b, c, (a + b + c) / 3


def bouncing(ns, x, v, wall):
    x = x + DT * v
    return x, ns.where(x > wall, -v, v - DT), wall


def driven(ns, x, v, clock):
    time = (clock[0] if clock.ndim else clock) + DT
    return x + DT * v, v + DT * (time - x), time


def midpoint(ns, *state):
    half = [s + DT / 2 * k for s, k in zip(state, lorenz(*state), strict=True)]
    return [s + DT * k for s, k in zip(state, lorenz(*half), strict=True)]


def runge_kutta(ns, *state):
    def ahead(slopes, time):
        return lorenz(*(s + time * k for s, k in zip(state, slopes, strict=True)))

    k1 = lorenz(*state)
    k2 = ahead(k1, DT / 2)
    k3 = ahead(k2, DT / 2)
    k4 = ahead(k3, DT)
    slopes = zip(state, k1, k2, k3, k4, strict=True)
    return [s + DT / 6 * (a + 2 * b + 2 * c + d) for s, a, b, c, d in slopes]


@pytest.fixture
def kernels(monkeypatch):
    """The distinct kernels that the test needs, as in a new process."""
    texts, write = set(), kernel_text.write

    def noting(*args):
        text = write(*args)
        texts.add(text.source)
        return text

    monkeypatch.setattr(kernel_text, "write", noting)
    monkeypatch.setattr(pending.backlog, "_cutter", cuts.Cutter())
    for table in ("_plans", "_routines", "launches_alone"):
        monkeypatch.setattr(plans, table, {})
    return texts


def run(step, device, turns):
    want = list(np.random.default_rng(0).random((3, 5)))
    got = [xp.asarray(x, device=device) for x in want]
    for _ in range(turns):
        got, want = step(xp, *got), step(np, *want)
    assert_same(tuple(got), tuple(want))


@pytest.mark.parametrize("tuned_from", [2**14, 0], ids=["small", "large"])
@pytest.mark.parametrize(
    ("step", "most"),
    [
        (euler, 5),
        (euler_with_named_slopes, 5),
        (euler_in_place, 5),
        (leapfrog, 7),
        (one_array, 3),
        (recurrence, 5),
        (bouncing, 5),
        (driven, 7),
        (midpoint, 6),
        (runge_kutta, 8),
    ],
)
def test_a_loop_settles(step, most, tuned_from, kernels):
    run(step, gk.device("reference")._with_target(tuned_from=tuned_from), 100)
    assert len(kernels) <= most


def test_a_settled_loop_still_fuses_several_turns(real_device, kernels):
    with gk.profile() as profile:
        run(euler, real_device, 60)
    assert len(kernels) <= 5
    assert sum(timing.launches for timing in profile.kernels.values()) <= 60 // 2
