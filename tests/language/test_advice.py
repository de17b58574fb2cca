"""What a newcomer writes from habit gets help that leads the right way."""

import gk
import pytest


def only_help(source):
    with pytest.raises(gk.CompileError) as caught:
        gk.compile(source)
    (diagnostic,) = caught.value.diagnostics
    return diagnostic.help


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("y = np.sin(x)", "need no prefix"),
        ("y = math.sqrt(k)", "need no prefix"),
        ("y = true", "`True`"),
        ("y = x[threadIdx.x]", "no thread ids"),
        ("y = stack((x, x))", "`empty`"),
        ("norms = 1; y = norm", "did you mean `norms`"),
        ("y = x.sum()", "`sum(x, ...)`"),
        ("y = x.reshape(2, -1)", "`reshape(x, ...)`"),
        ("y = x.ravel()", "`reshape(x, (-1,))`"),
        ("for i in prange(n): pass", "`parallel(n)`"),
        ("for v in x: pass", "range(len(x))"),
        ("for i in parallel(1, n): pass", "parallel(range(a, b))"),
        ("y = sum(x[i] for i in range(n))", "no comprehensions"),
        ("y = k > 0 && k < 3", "`and`"),
        ("y = k > 0 || k < 3", "`or`"),
        ("y = k ? 1 : 0", "a if condition else b"),
        ("k++", "+= 1"),
    ],
)
def test_in_a_body(body, text):
    assert text in only_help(f"kernel f(x: f32[n], k: int):\n    {body}\n")


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("N = 3", "`const N = ...`"),
        ("class P:\n    x: f32", "`struct`"),
        ("from math import sqrt", "need no import"),
        ("from std.random import *", "list the names"),
        ("kernel f(mut x: f32[n]):\n    pass", "`x: mut f32[n]`"),
        ("kernel f(x: f32[:]):\n    pass", "`f32[n]`"),
        ("kernel f() -> tuple[f32, f32]:\n    return 1, 2", "`-> (A, B)`"),
    ],
)
def test_in_a_declaration(source, text):
    assert text in only_help(source)
