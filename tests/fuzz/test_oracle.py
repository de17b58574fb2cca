"""The oracle is independent of gk, and gives answers that were worked out without it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from oracle import Oracle, Unspecified


def test_it_imports_nothing_from_gk():
    code = "import sys, oracle; print([name for name in sys.modules if name.split('.')[0] == 'gk'])"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert done.stdout == "[]\n", done.stderr


def test_a_name_is_rebound_in_a_loop():
    source = """\
kernel run(x: f32[n, k], steps: int) -> f32[n]:
    out = zeros(n, f32)
    for i in parallel(n):
        y = x[i] + 1
        for s in range(steps):
            y = y * 2
        out[i] = sum(y)
    return out
"""
    (out,) = Oracle(source).run(np.ones((3, 4), np.float32), 2)
    assert (out.tolist(), out.dtype) == ([32, 32, 32], np.float32)


@pytest.mark.parametrize(("type", "change"), [("vec3[n]", 1), ("f32[n, 3]", 0)])
def test_an_element_is_a_value_and_a_row_is_a_view(type, change):
    source = f"""\
const vec3 = f32[3]

kernel run(x: mut {type}) -> f32:
    old = x[0]
    x[0] += 1
    change = max(x[0] - old)
    x[0], x[1] = x[1], x[0]
    return change
"""
    x = np.zeros((2, 3), np.float32)
    assert Oracle(source).run(x) == (change,)
    assert x.tolist() == [[0, 0, 0], [1, 1, 1]]


def test_a_parallel_sum_is_a_tree():
    source = """\
kernel run(x: f32[n]) -> (f32, f32):
    tree: f32 = 0
    for i in parallel(n):
        tree += x[i]
    line: f32 = 0
    for i in range(n):
        line += x[i]
    return tree, line
"""
    assert Oracle(source).run(np.array([2**24, 1, 1, 1], np.float32)) == (2**24 + 2, 2**24)


@pytest.mark.parametrize(("type", "dtype", "bits"), [("f32", "f4", 13), ("f64", "f8", 27)])
def test_a_matrix_product_does_not_round_its_terms(type, dtype, bits):
    source = f"kernel run(a: {type}[n, k], b: {type}[k, m]) -> {type}[n, m]:\n    return a @ b"
    a, b = np.array([[-1, 1 + 2.0**-bits]], dtype), np.array([[1], [1 - 2.0**-bits]], dtype)
    assert Oracle(source).run(a, b)[0].tolist() == [[-(4.0**-bits)]]


@pytest.mark.parametrize(
    ("value", "error"),
    [
        ("x[n - 4]", IndexError),
        ("sum(x[: n + 1])", IndexError),
        ("f32(n ** (1 - n))", ValueError),
        ("sin(x[0])", Unspecified),
        ("cumulative_sum(x, axis=0)[-1]", Unspecified),
    ],
)
def test_it_gives_no_value_where_the_manual_has_none(value, error):
    with pytest.raises(error):
        Oracle(f"kernel run(x: f32[n]) -> f32:\n    return {value}").run(np.full(3, 0.1, "f4"))
