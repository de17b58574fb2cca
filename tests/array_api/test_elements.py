"""Single elements and 0-d results are values, as in NumPy. Rows and slices are views."""

import random

import gk
import gk.array_api as xp
import numpy as np
import pytest
from gk.stdlib import reduce
from harness import assert_same, raises

M = gk.compile("""
struct Body:
    mass: f32
    at: f32[2]

kernel bump(x: mut int[...]):
    x += 1

kernel total(x: int[n], start: int) -> int:
    return start + sum(x)
""")

PROGRAMS = [
    "a[0], a[1] = a[1], a[0]",
    "a[0], a[1], a[2] = a[2], a[0], a[1]",
    "m[0, 1], m[1, 0] = m[1, 0], m[0, 1]",
    "r = a[2]; a[2] = 9",
    "r = a[2]; a += 1; r = r * a",
    "r = a[2]; a[...] = a * 2; r = float(r)",
    "r = a[0]; r += 5",
    "r = s = a[0]; s += 0.5; s *= a",
    "a[1] += a[0]; a[1] *= a[1]",
    "a -= a[0]",
    "r = list(a); a[:] = 0",
    "r = max(a); a[:] = 0",
    "r = xp.unstack(a); a[:] = 0",
    "r = a[xp.argmax(a)]; a[:] = 0",
    "for k, v in enumerate(a[:-1]): a[k + 1] += v",
    "shuffle(a)",
    "r = xp.asarray(a[0]); s = r; s += 1",
    "z = xp.asarray(a[0]); r = z[()]; z[...] = 7",
    "t = 0; r = []\nfor v in a: t += v; r.append(t)",
    "r = s = xp.sum(a); s += 1",
    "r = s = a @ a; s += 1",
    "r = a[1, ...]; r += 1",
    "r = xp.squeeze(a[:1], 0); r += 1",
    "r = m[0]; m[0] = 9; r[1] = 4",
    "for row in m: row += 1",
    "r = len(set(a)), len({*a, 3, 1.0}), {3: 7}[a[0]], len({xp.sum(a), xp.sum(a)})",
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_as_numpy(device, code):
    def run(namespace, **where):
        names = {"xp": namespace, "shuffle": random.Random(0).shuffle, "r": 0}
        names["a"] = namespace.asarray([3, 1, 3, 8], **where)
        names["m"] = namespace.asarray([[1, 2], [3, 4]], **where)
        exec(code, names)
        return [np.asarray(names[name]) for name in "amr"]

    for got, want in zip(run(xp, device=device), run(np), strict=True):
        assert_same(got, want)


def test_an_element_survives_every_kind_of_write(device):
    a = gk.asarray([1, 2], device=device)
    for write in (M.bump, lambda a: gk.copy(a, np.asarray(a) + 1), lambda a: a.__iadd__(1)):
        old, want = a[0], np.asarray(a)[0]
        write(a)
        assert (int(old), int(a[0])) == (want, want + 1)
    assert int(M.total(a, a[0])) == 13


def test_an_element_of_shared_memory():
    host = np.array([1.0, 2.0])
    first = gk.asarray(host, device="reference", copy=False)[0]
    host[0] = 5
    assert float(first) == 1
    # NumPy 2.1 makes every import read-only, even of its own arrays.
    assert np.from_dlpack(first).flags.writeable == np.from_dlpack(host).flags.writeable


def test_results_of_kernels_are_values(device):
    a = gk.asarray([1, 2], device=device)
    for first in (M.total(a, 0), reduce.sum(a)):
        second = first
        second += 1
        assert (int(first), int(second)) == (3, 4)


def test_writing_to_an_element_names_the_view(device):
    a = gk.asarray([1, 2], device=device)
    M.bump(a[1, ...])
    for write in (
        lambda: reduce.sum(a, out=a[1]),
        lambda: M.bump(a[1]),
        lambda: M.bump(a[1][None]),
        lambda: gk.copy(a[1], a[0]),
        lambda: a[1].__setitem__(..., 5),
    ):
        with raises(ValueError, "a[k, ...]"):
            write()
    assert_same(a, [1, 3])


def test_arrays_do_not_hash():
    m = gk.zeros((2, 2), device="reference")
    for x in (m, m[0], m[0, 0, ...]):
        with raises(TypeError, "unhashable"):
            hash(x)


def test_struct_elements(device):
    host = np.array([(1, (2, 3)), (4, (5, 6))], M.Body.dtype)
    a = gk.asarray(host, device=device)
    a[0], a[1] = a[1], a[0]
    assert_same(a, host[::-1])
    first = a[0]
    mass = first["mass"]
    first["mass"] += 3
    a[1]["at"] = [7, 8]
    assert_same((mass, first["mass"], a["mass"], a["at"]), (4.0, 7.0, [7, 1], [[5, 6], [7, 8]]))
    with raises(ValueError, "a[k, ...]"):
        a[0]["at"][1] = 0


def test_reading_an_element_copies_nothing(real_device):
    a = gk.asarray([1.0, 2.0], device=real_device)
    with gk.profile() as profile:
        assert [float(v) for v in a] == [1, 2]
        gk.eval(a * a[1] + a[0])
    assert sum(timing.launches for timing in profile.kernels.values()) == 1


def test_replays_read_elements_afresh_and_carry_scalars(device):
    a = gk.asarray([1, 10], device=device)
    total, before = xp.sum(a), a[0]
    with gk.record(device) as graph:
        a[0], a[1] = a[1], a[0]
        a[0] += 1
        total += a[0]
        with raises(ValueError, "a[k, ...]"):
            before += 1
    graph.replay(2)
    assert_same((a, total, before), ([2, 11], 24, 1))
