"""Compares both modes of differentiation with central differences."""

import inspect

import gk
import numpy as np


def _floats(value):
    value = np.asarray(value)
    if value.dtype.names:
        return [part for name in value.dtype.names for part in _floats(value[name])]
    return {"f": [value], "c": [value.real, value.imag]}.get(value.dtype.kind, [])


def _flat(values):
    values = values if isinstance(values, tuple | list) else [values]
    return np.concatenate([part.ravel() for value in values for part in _floats(value)])


def _random_like(value, rng):
    made = np.array(value)
    for part in _floats(made):
        part[...] = rng.standard_normal(part.shape)
    return made[()]


def agree(kernel, *args, tolerance=1e-6):
    """Differentiates by all the arguments, which hold `f64` or `c128`."""
    rng, params = np.random.default_rng(1), inspect.signature(kernel).parameters
    tangents = {name: _random_like(arg, rng) for name, arg in zip(params, args, strict=True)}

    def moved(step):
        given = [arg + step * way for arg, way in zip(args, tangents.values(), strict=True)]
        results = kernel(*given)
        results = () if results is None else results if isinstance(results, tuple) else (results,)
        pairs = zip(given, params.values(), strict=True)
        return _flat([*results, *(a for a, p in pairs if p.annotation.startswith("mut "))])

    before = _flat(args)
    outputs, changes = gk.jvp(kernel, *args, tangents=tangents)
    np.testing.assert_allclose(_flat(outputs), moved(0), rtol=1e-12, atol=1e-14)
    slopes = (moved(1e-6) - moved(-1e-6)) / 2e-6
    assert slopes.any()
    np.testing.assert_allclose(_flat(changes), slopes, rtol=tolerance, atol=tolerance)

    outputs, pull = gk.vjp(kernel, *args, wrt=tuple(params))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    weights = [_random_like(output, rng) for output in outputs]
    reverse = _flat(pull(*weights)) * _flat(list(tangents.values()))
    assert abs(reverse.sum() - _flat(weights) @ _flat(changes)) < 1e-11 * abs(reverse).sum()
    np.testing.assert_array_equal(_flat(args), before)
