"""A def that is passed to another module's kernel keeps its own constants, uniforms and imports."""

import inspect
import pickle

import gk
import numpy as np
import pytest
from harness import assert_same, raises
from runtime_helpers import floats, kernels

SOURCE = """
const K = 1.0
const TABLE = [K, 2 * K]
uniform u: f32 = 0

struct Gain:
    by: f32 = K

def inner(v: f32):
    return v * Gain().by * TABLE[0] / K + u

def g(v: f32):
    return inner(v)

def twice_over(v: f32, h: const):
    return h(h(v)) + u

@reduction(identity=0.0)
def join(a: f32, b: f32) -> f32:
    return a + b + K * a * b

kernel f(x: mut f32[n], h: const):
    for i in parallel(n):
        x[i] = h(x[i]) + 100 * K + u

kernel both(x: mut f32[n], hs: const):
    for i in parallel(n):
        x[i] = hs[0](x[i]) * 100 + hs[1](x[i])

kernel fold(x: f32[n], h: const) -> f32:
    return reduce(h, x)
"""


def after(kernel, device, *args):
    x = gk.full(1, 1, np.float32, device=device)
    kernel(x, *args)
    return x.item()


def test_it_has_its_own_constants(device):
    a, b = gk.compile(SOURCE), gk.compile(SOURCE, constants={"K": 5.0})
    assert [after(a.f, device, h) for h in (a.g, b.g, a.g, b.g)] == [101, 105, 101, 105]
    assert after(b.f, device, a.g) == 501
    x = gk.asarray(np.float32([1, 2]), device=device)
    assert (float(a.fold(x, a.join)), float(a.fold(x, b.join))) == (5, 13)


def test_it_has_its_own_uniforms_as_they_are_at_each_call(device):
    a, b = gk.compile(SOURCE), gk.compile(SOURCE)
    a.u = 1000
    for value in (2, 3, 4):
        b.u = value
        assert after(a.f, device, b.g) == 1101 + value


def test_unpickled_modules_keep_their_uniforms_apart(device):
    a = gk.compile(SOURCE)
    first, b, c = (pickle.loads(pickle.dumps(a)) for _ in range(3))
    b.u, c.u = 2, 3
    for _ in range(2):
        assert [after(first.f, device, h) for h in (b.g, c.g)] == [103, 104]
        assert after(first.both, device, (b.g, c.g)) == 304
        assert after(first.both, device, (c.g, b.g)) == 403


def test_a_def_called_on_arrays_takes_one_too(device):
    a, b = gk.compile(SOURCE), gk.compile(SOURCE, constants={"K": 5.0})
    x = gk.asarray(floats(3), device=device)
    assert_same((a.twice_over(x, b.g), a.twice_over(x, a.g)), ([0, 25, 50], [0, 1, 2]))
    a.u, b.u = 100, 1
    assert_same(a.twice_over(x, b.g), [106, 131, 156])


def test_it_may_come_from_another_source(tmp_path):
    (tmp_path / "lib.gk").write_text("uniform g: f32 = 7\ndef add(v: f32): return v + g\n")
    (tmp_path / "main.gk").write_text("from lib import add\ndef twice(v: f32): return add(2 * v)\n")
    other, x = gk.load(tmp_path / "main.gk"), floats(2)
    kernels("reference").mapped(x, other.twice)
    assert_same(x, [7, 9])


@pytest.mark.parametrize("option", [{"precision": "double"}, {"math": "fast"}, {"checks": False}])
def test_its_module_must_have_the_same_arithmetic(option):
    a, b = gk.compile(SOURCE, device="reference"), gk.compile(SOURCE, name="b", **option)
    with raises(TypeError, "'h'", "'g' of b", *option):
        a.f(floats(1), b.g)


def test_a_default_is_the_def_of_the_file_that_wrote_it(device, tmp_path):
    (tmp_path / "lib.gk").write_text(
        "def g(v: f32):\n    return v + 1\n"
        "def through(v: f32, h: const = g):\n    return h(v)\n"
        "kernel f(x: mut f32[n], h: const = g):\n    x[0] = h(x[0])\n"
    )
    main = tmp_path / "main.gk"
    main.write_text("from lib import f, through\ndef g(v: f32):\n    return v + 100\n")
    m = gk.load(main)
    assert (after(m.f, device), after(m.f, device, m.g)) == (2, 101)
    assert m.through(gk.full(1, 1, np.float32, device=device)).item() == 2


def _with_defs_in_constants(folder, k):
    """A module whose `g` adds k, and whose imported `add` adds 10 * k."""
    folder.mkdir()
    (folder / "lib.gk").write_text(f"def add(v: f32):\n    return v + {10 * k}\n")
    (folder / "main.gk").write_text(
        "from lib import add as plus\n"
        f"def g(v: f32):\n    return v + {k}\n"
        "const OP = g\nconst IMPORTED = plus\nconst BUILT_IN = sqrt\nconst OPS = (g, plus)\n"
        "def through(v: f32, h: const):\n    return h(v)\n"
        "kernel f(x: mut f32[n], h: const = g):\n    x[0] = h(x[0])\n"
        "kernel both(x: mut f32[n], hs: const):\n    x[0] = hs[0](x[0]) * 100 + hs[1](x[0])\n"
    )
    return gk.load(folder / "main.gk")


def test_a_constant_that_holds_a_def_keeps_its_module(device, tmp_path):
    a, b = _with_defs_in_constants(tmp_path / "a", 1), _with_defs_in_constants(tmp_path / "b", 2)
    default = inspect.signature(b.f).parameters["h"].default
    unpickled = pickle.loads(pickle.dumps(b.IMPORTED))
    defs = (a.OP, b.OP, a.IMPORTED, b.IMPORTED, b.BUILT_IN, default, unpickled)
    x = gk.full(1, 1, np.float32, device=device)
    for _ in range(2):
        assert [after(a.f, device, h) for h in defs] == [2, 3, 11, 21, 1, 3, 21]
        assert [after(a.both, device, hs) for hs in (a.OPS, b.OPS)] == [211, 321]
        assert [a.through(x, h).item() for h in defs] == [2, 3, 11, 21, 1, 3, 21]


def test_a_def_cannot_be_a_constants_new_value(tmp_path):
    m = _with_defs_in_constants(tmp_path / "m", 1)
    for name, value in (("OP", m.OP), ("OP", m.g), ("OPS", m.OPS)):
        with raises(TypeError, "constants cannot hold <gk def g of", "const parameter"):
            gk.load(tmp_path / "m" / "main.gk", constants={name: value})
