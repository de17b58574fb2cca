"""Runs a generated program on the interpreter and on devices, which must agree bit for bit."""

import functools
from unittest import mock

import gk
import numpy as np
from generator import Generator
from gk.codegen import planner
from harness import DTYPES, assert_same

# Neighbours differ in what guards test, so that a variant meets launches it was not made for.
PLANES = [(1, 1), (2, 3), (5, 4), (7, 16), (8, 8), (33, 20), (36, 64), (17, 131), (40, 36), (64, 1)]
PLANES += [(1, 70), (3, 1100), (2, 2052), (300, 5), (130, 132), (70, 64), (0, 4), (3, 0)]
INTEGERS = [0, 1, 1, 2, 3, 5, 17, -1, -2, 63, 64, 2**30, 2**31 - 1, -(2**31)]
LONG_INTEGERS = [2**32 + 1, 2**44 + 1, 2**63 - 1, -(2**63)]


def _values(rng, type, shape):
    dtype = np.dtype(DTYPES[type])
    if dtype.kind == "f":
        return (rng.standard_normal(shape) * rng.choice([1, 10])).astype(dtype)
    if rng.random() < 0.2:
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return rng.integers(-2 * (dtype.kind == "i"), 12, shape).astype(dtype)


def _array(rng, type, shape, plain):
    """A whole array, and a function that gives its view of this shape."""
    steps = [1 if plain else int(rng.choice([1, 1, 1, 1, 2, -1])) for _ in shape]
    margins = [(0, 0) if plain else rng.choice([0, 0, 1, 3, 4], 2).tolist() for _ in shape]
    whole = [a + n * abs(step) + b for n, step, (a, b) in zip(shape, steps, margins, strict=True)]
    window = tuple(slice(a, n - b) for n, (a, b) in zip(whole, margins, strict=True))
    strided = tuple(slice(None, None, step) for step in steps)
    if len(shape) == 2 and not plain and rng.random() < 0.25:
        return _values(rng, type, whole[::-1]), lambda x: x.T[window][strided]
    return _values(rng, type, whole), lambda x: x[window][strided]


def _calls(parameters, rng, count):
    for call in range(count):
        if call % 2 == 0:
            n, m = PLANES[rng.integers(len(PLANES))]
            sizes = {"n": n, "m": m, "k": int(rng.choice([1, 3, 8, 8, 13]))}
        plain = rng.random() < 0.5
        arrays = [_array(rng, p.type, [sizes[s] for s in p.shape], plain) for p in parameters]
        s, t = (int(rng.choice(choices)) for choices in (INTEGERS + LONG_INTEGERS, INTEGERS))
        yield arrays, (s, t, float(rng.choice([0.0, 1.5, -3.0, 1e10])))


def _outcome(kernel, arrays, scalars, device):
    """The results and the whole arrays, or the class of the error."""
    wholes = [gk.asarray(whole.copy(), device=device) for whole, _ in arrays]
    try:
        views = (view(whole) for whole, (_, view) in zip(wholes, arrays, strict=True))
        results = kernel(*views, *scalars)
        device.synchronize()
    except gk.BoundsError:
        return gk.BoundsError
    return tuple(np.asarray(value) for value in (*results, *wholes))


def check(seed, devices, *, fuse=True, calls=4):
    """Compares one program on several calls. Gives how many of them ran without an error."""
    generator = Generator(seed)
    source = generator.program()
    clean, where = 0, "loading"
    try:
        with mock.patch.object(planner, "plan", functools.partial(planner.plan, fuse=fuse)):
            kernel = gk.compile(source).run
            for arrays, scalars in _calls(generator.parameters, np.random.default_rng(seed), calls):
                where = f"{[view(whole).shape for whole, view in arrays[:3]]} and {scalars}"
                want = _outcome(kernel, arrays, scalars, gk.device("reference"))
                clean += want is not gk.BoundsError
                for name, device in devices.items():
                    got = _outcome(kernel, arrays, scalars, device)
                    assert (got is gk.BoundsError) == (want is gk.BoundsError), f"{name}: {got}"
                    assert_same(got, want, f"{name}: result")
    except Exception as error:
        error.add_note(f"{source}\nseed {seed}, fuse={fuse}, at {where}")
        raise
    return clean
