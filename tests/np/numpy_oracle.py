"""Runs one line of Python with `np` as NumPy and as gk.np, on inputs that Hypothesis draws.

A line's free names say what to draw:

| Name | Is |
|---|---|
| `r_nm`, `r2_nm` | Two arrays of the family `r` (see `FAMILIES`) with the shape `(n, m)` |
| `R_nm` | The same, but with small finite values only |
| `n`, `m`, `k`; `N`, `M`, `K` | Lengths from 0; and from 1. A digit in a shape is itself |
| `a_s`, `a_t`, `a_o` | Shapes: one of 1 to 3 axes; one that broadcasts to it; one of 0 to 2 axes |
| `axis`, `axes` | An axis of the shape `s`; and also None or a tuple |
| `flag`, `flag2`, `j`, `number`, `T` | Bools, a small integer, a Python or NumPy scalar, a dtype |
| `pick(a, b)` | One of its arguments |

Both sides must give the same values, shapes and dtypes, leave the inputs the same, and agree on
which results are views of which inputs. Where NumPy raises an error, so must gk. Nor
may gk download an array to compute a result.
"""

import ast
import contextlib
import math
import os
import re
import warnings
from unittest import mock

import gk
import numpy
from gk import np as ours
from hypothesis import note, reject
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

INTEGERS = ["i8", "u1", "i4", "i1", "u8", "i2", "u4", "u2"]
FAMILIES = {
    "a": ["f8", "f4", "c16", "?", *INTEGERS, "f2", "c8"],  # any
    "r": ["f8", "f4", "?", *INTEGERS, "f2"],  # real
    "n": ["f8", "f4", *INTEGERS],  # real numbers
    "f": ["f8", "f4"],
    "z": ["f8", "c16", "f4", "c8", "i8"],
    "c": ["c16", "c8"],
    "i": INTEGERS,
    "l": ["i8", "i4"],
    "b": ["?"],
}
_ARRAY = re.compile(r"([A-Za-z])\d?_(\w+)")
_FACTORISES = re.compile("linalg|polyfit")
_LENGTHS = [3, 4, 2, 5, 1]
_NUMBERS = [2, 1.5, True, -1, 0, 0.5, numpy.float32(2), numpy.int8(3), numpy.float64(-2)]


def _elements(rng, shape, dtype, is_wild):
    if dtype.kind == "b":
        return numpy.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        x = rng.integers(-5 * (dtype.kind == "i"), 8, shape)
        rare = [numpy.iinfo(dtype).min, numpy.iinfo(dtype).max]
    else:
        x = numpy.where(
            rng.random(shape) < 0.5, rng.integers(-6, 7, shape) / 2, rng.normal(size=shape)
        )
        if dtype.kind == "c":  # their infinities follow the Array API standard, and not NumPy
            x, is_wild = x + 1j * rng.normal(size=shape), False
        rare = [math.nan, math.nan, math.inf, -math.inf]
    x = numpy.asarray(x).astype(dtype)
    if is_wild:
        x = numpy.where(rng.random(shape) < 0.2, rng.choice(numpy.array(rare, dtype), shape), x)
    return x


class Inputs:
    """The values of one example, which are drawn when a line first uses them."""

    def __init__(self, data):
        self.draw, self.values, self.picks = data.draw, {}, []

    def __getitem__(self, name):
        if name not in self.values:
            self.values[name] = self._drawn(name)
            note(f"{name} = {self.values[name]!r}")
        return self.values[name]

    def _one(self, choices):
        return self.draw(st.sampled_from(choices))

    def _drawn(self, name):
        if name in "nmkNMK":
            return self._one(_LENGTHS + [0] * name.islower())
        if name in "so":
            ranks = [2, 1, 3] if name == "s" else [1, 0, 2]
            return tuple(self._one(_LENGTHS * 2 + [0]) for _ in range(self._one(ranks)))
        if name == "t":
            kept = self["s"][self.draw(st.integers(0, len(self["s"]))) :]
            return tuple(self._one([length, length, 1]) for length in kept)
        if name == "axis":
            return self.draw(st.integers(-len(self["s"]), len(self["s"]) - 1))
        if name == "axes":
            return self._one([self["axis"], None, self.draw(hnp.valid_tuple_axes(len(self["s"])))])
        simple = {"flag": [False, True], "flag2": [True, False], "j": [1, 0, -1, 2, -2, 3]}
        simple |= {"number": _NUMBERS, "T": FAMILIES["a"]}
        if name in simple:
            return self._one(simple[name])
        family, letters = _ARRAY.fullmatch(name).groups()
        shape = (
            self[letters]
            if letters in "sto"
            else [int(c) if c.isdigit() else self[c] for c in letters]
        )
        dtype, seed = (
            numpy.dtype(self._one(FAMILIES[family.lower()])),
            self.draw(st.integers(0, 99)),
        )
        rng = numpy.random.default_rng([seed, *name.encode()])
        return _elements(rng, tuple(shape), dtype, family.islower() and self._one([True, False]))

    def picker(self):
        """A `pick` whose choices are the same for both libraries."""
        calls = iter(range(100))

        def pick(*choices):
            if (call := next(calls)) == len(self.picks):
                self.picks.append(self.draw(st.integers(0, len(choices) - 1)))
                note(f"pick {self.picks[-1]}")
            return choices[self.picks[call]]

        return pick


def _free_names(tree):
    """The names that a line needs, and those of them that may be given as host arrays."""
    uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    own = {node.id for node in uses if isinstance(node.ctx, ast.Store)}
    simple = {*"nmkNMKsjT", "axis", "axes", "flag", "flag2", "number"}
    names = {node.id for node in uses if node.id in simple or _ARRAY.fullmatch(node.id)} - own
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    passed = {x for call in calls if ast.unparse(call.func).startswith("np.") for x in call.args}
    # Only a line of several statements writes to its inputs.
    needed = names if len(tree.body) > 1 else {node.id for node in uses if node not in passed}
    return sorted(names), names - needed


def _laid_out(x, form, device):
    """The same elements for NumPy and for gk, with the same strides."""
    if form == "host":
        return x.copy(), x.copy()
    if form == "pending":
        return x.copy(), _pending(x, device)
    if form == "plain" or not x.ndim:
        return x.copy(), gk.asarray(x, device=device)
    if form == "transposed":
        return x.T.copy().T, gk.asarray(x.T.copy(), device=device).T
    wide = numpy.repeat(x[..., ::-1], 2, axis=-1)
    return wide[..., ::-2], gk.asarray(wide, device=device)[..., ::-2]


def _pending(x, device):
    stored = gk.asarray(x, device=device)
    return gk.array_api.asarray(gk.array_api.where(True, stored, stored))


def _run(tree, names):
    *before, last = tree.body
    exec(compile(ast.Module(before, []), "<case>", "exec"), names)
    return eval(compile(ast.Expression(last.value), "<case>", "eval"), names)


def _leaves(got, want):
    if isinstance(want, tuple | list):
        assert isinstance(got, list if isinstance(want, list) else tuple), (got, want)
        assert getattr(got, "_fields", None) == getattr(want, "_fields", None)
        assert len(got) == len(want), (got, want)
        return [pair for both in zip(got, want, strict=True) for pair in _leaves(*both)]
    return [(got, want)]


def _assert_close(got, want, eps):
    if not isinstance(want, numpy.ndarray | numpy.generic) and not isinstance(got, gk.Array):
        assert type(got) is type(want) and (got == want or (got != got and want != want)), (
            got,
            want,
        )
        return
    if isinstance(got, gk.Array) and isinstance(want, numpy.generic):
        assert got.is_scalar, "NumPy gives a scalar"
    got, want = numpy.asarray(got), numpy.asarray(want)
    if want.dtype.kind not in "fc":
        numpy.testing.assert_array_equal(got, want, strict=True)
        return
    eps = max(eps, float(numpy.finfo(want.dtype).eps))
    slack = min(500 * eps, 0.02) * max(
        float(numpy.abs(want[numpy.isfinite(want)]).max(initial=0)), 1
    )
    assert got.dtype == want.dtype, f"the dtype is {got.dtype}, and NumPy's {want.dtype}"
    got, want = (
        got.astype(numpy.result_type(got, float)),
        want.astype(numpy.result_type(want, float)),
    )
    numpy.testing.assert_allclose(got, want, rtol=0, atol=slack, strict=True)


def default_device(device):
    return mock.patch.dict(os.environ, GK_DEVICE=str(device))


def compare(line, data, device):
    """Checks one example of a line."""
    tree, inputs = ast.parse(line), Inputs(data)
    names, loose = _free_names(tree)
    theirs, mine = {"np": numpy, "pick": inputs.picker()}, {"np": ours, "pick": inputs.picker()}
    arrays = [name for name in names if _ARRAY.fullmatch(name)]
    for name in names:
        theirs[name] = mine[name] = inputs[name]
        if name in arrays:
            forms = ["plain", "strided", "pending", "transposed", *["host"] * (name in loose)]
            form = data.draw(st.sampled_from(forms), label=name)
            theirs[name], mine[name] = _laid_out(inputs[name], form, device)
    with warnings.catch_warnings(), numpy.errstate(all="ignore"), default_device(device):
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", numpy.exceptions.ComplexWarning)
        try:
            want = _run(tree, theirs)
        except Exception as error:
            try:
                got = str(_run(tree, mine))  # printing waits, which raises a failed check
            except (ArithmeticError, LookupError, TypeError, ValueError):
                reject()  # this example does not count, since it compared no values
            raise AssertionError(f"gk gave {got}, where NumPy raised {error!r}") from None
        # Only a factorisation may use the host, on a device that has no library for it.
        with contextlib.nullcontext() if _FACTORISES.search(line) else gk.no_transfers():
            got = _run(tree, mine)
        floats = [inputs[name].dtype for name in arrays if inputs[name].dtype.kind in "fc"]
        eps = max((float(numpy.finfo(dtype).eps) for dtype in floats), default=0)
        for result, wanted in _leaves(got, want):
            _assert_close(result, wanted, eps)
            if isinstance(wanted, numpy.ndarray):
                assert isinstance(result, gk.Array) and result.device == device
                for name in (name for name in arrays if isinstance(mine[name], gk.Array)):
                    is_view = numpy.shares_memory(wanted, theirs[name])
                    assert ours.shares_memory(result, mine[name]) == is_view, f"a view: {is_view}"
        for name in arrays:
            _assert_close(mine[name], theirs[name], eps)
