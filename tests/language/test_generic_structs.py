"""Dicts and records take their struct type from the parameter's annotation, at any depth."""

import gk
import numpy as np
import pytest
from harness import raises

SOURCE = """
struct Twin[T]:
    a: T

struct P[T]:
    a: T

struct Q[A, B]:
    first: A
    second: B[2]
    third: A = 5

const wide = f64

def scaled[T](v: T, p: P[P[T]]):
    return v * p.a.a

kernel nested[T](x: T[n], p: P[P[T]]) -> T:
    return x[0] * p.a.a

kernel alone[T](p: P[P[T]]) -> T:
    return p.a.a

kernel beside_a_scalar[T](k: T, p: P[T]) -> T:
    return k * p.a

kernel beside_records[T](ps: P[T][n], p: P[P[T]]) -> T:
    return ps[0].a * p.a.a

kernel mixed[T](x: T[n], q: Q[T, wide]) -> f64:
    return x[0] * q.first + q.second[1] * q.third

kernel two[A, B](x: A[n], q: Q[A, P[B]]) -> B:
    return q.second[1].a

kernel by_const(p: P[D], D: const) -> f64:
    return p.a
"""
INNER = {"a": {"a": 0.1}}


@pytest.fixture(scope="module")
def m():
    return gk.compile(SOURCE)


def test_an_array_decides_a_nested_dict(m, device):
    for dtype in (np.float64, np.float32):
        x = gk.full(1, 1, dtype, device=device)
        assert m.nested(x, INNER).item() == m.scaled(x, INNER).item() == float(dtype(0.1))


def test_what_else_decides():
    m, one = gk.compile(SOURCE, device="reference"), np.ones(1)
    records = np.ones(1, [("a", "f8")])
    results = [
        m.alone({"a": {"a": np.float64(0.1)}}),
        m.alone({"a": m.P[np.float64](0.1)}),
        m.alone(np.array(((0.1,),), [("a", records.dtype)])[()]),
        m.beside_a_scalar(np.float64(1), {"a": 0.1}),
        m.beside_records(records, INNER),
        m.mixed(one, {"first": 0.1, "second": [0, 0]}),
        m.mixed(np.int8([0]), {"first": 1, "second": [0, 0.1], "third": 1}),
        m.two(np.int8([0]), {"first": 1, "second": [{"a": one[0]}, {"a": 0.1}]}),
        m.by_const({"a": 0.1}, np.float64),
    ]
    assert [float(result) for result in results] == [0.1] * len(results)
    assert m.alone(INNER).dtype == np.float32
    assert m.alone({"a": {"a": 2**40 + 1}}) == 2**40 + 1


@pytest.mark.parametrize(
    ("given", "words"),
    [({"a": {"b": 1.0}}, "field 'b'"), ({"a": 1.0}, r"'p'.a must be"), ({"a": {"a": "x"}}, "str")],
)
def test_a_dict_that_does_not_fit_is_named(given, words):
    m = gk.compile(SOURCE, device="reference")
    with raises(TypeError, words):
        m.nested(np.ones(1), given)
    with raises(TypeError, words):
        m.alone(given)
