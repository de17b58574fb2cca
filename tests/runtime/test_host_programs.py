"""The Python written for a plan's host code computes what the IR means."""

import gk
import numpy as np
import pytest
from gk.dsl import ir
from gk.dsl.ir import ops
from gk.dsl.types import BOOL, F16, F32, SCALARS
from gk.runtime import values
from gk.runtime.launch.pysource import Source
from harness import assert_same

REALS = [type for type in SCALARS.values() if type.kind != "complex"]


def samples(type):
    if type.kind == "float":
        info = np.finfo(type.dtype)
        edges = [0.0, -0.0, 0.1, -2.5, 3, info.max, info.smallest_subnormal, -np.inf, np.nan]
        return np.array(edges, type.dtype)
    low, high = type.limits
    edges = {low, high, 0, 1, -1, 7, -3, high // 3, 2**53 + 2**29 + 1}
    return np.array(sorted(n for n in edges if low <= n <= high), type.dtype)


def check(name, result, type, arity):
    params = tuple(ir.Var(type, "x") for _ in range(arity))
    columns = [grid.ravel() for grid in np.meshgrid(*[samples(type)] * arity)]
    with np.errstate(all="ignore"):
        want = ops.apply(name, result, columns)
    rows = list(zip(*(column.tolist() for column in columns), strict=True))
    source = Source()
    # The last operand as a variable, and as a constant.
    forms = [source.expr(ir.Op(result, name, params))]
    forms += [source.expr(ir.Op(result, name, (*params[:-1], ir.Const(type, r[-1])))) for r in rows]
    head = f"lambda {', '.join(map(source.name, params))}: "
    general, *special = source.run([f"f = [{', '.join(head + form for form in forms)}]"], "f")
    for functions in ([general] * len(rows), special):
        got = [function(*row) for function, row in zip(functions, rows, strict=True)]
        assert_same(np.array(got), np.array(want.tolist()), f"{name} on {type} to {result}")


@pytest.mark.parametrize("type", REALS, ids=str)
def test_operations(type):
    for name, row in ops.OPERATIONS.items():
        special = name in ("unravel", "fma") or (name == "nextafter" and type is F16)
        if type.kind in row.kinds and not (row.vendor or special):
            check(name, BOOL if row.test else type, type, row.arity)
    for result in REALS:
        check("cast", result, type, 1)


def test_jumps_out_of_loops_nested_deeper_than_python_allows(device):
    depth = 30
    lines = ["def find(x: mut i32[n], stop: int) -> int:", "    seen = 0"]
    lines += [
        f"{'    ' * (k + 1)}for i{k} in range({'stop * 2' if k == 0 else 'n'}):"
        for k in range(depth)
    ]
    body = [
        "if i0 == 1:",
        "    continue",
        "for j in parallel(n):",
        "    x[j] += 1",
        "seen += 1",
        "if seen == stop:",
        "    return i0",
    ]
    lines += ["    " * (depth + 1) + line for line in body]
    lines += [
        "    return -1",
        "kernel run(x: mut i32[n], stop: int) -> int:",
        "    return find(x, stop)",
    ]
    x = np.zeros(1, np.int32)
    assert gk.compile("\n".join(lines), device=device).run(x, 4) == 4
    assert_same(x, [4])


@pytest.mark.parametrize("kind", [float, np.float64])
def test_a_float_argument_is_rounded_to_f32_as_numpy_rounds_it(kind):
    text = values.shortcut(F32, kind, "x", "None")
    rounded = Source().run([f"def f(x): return {text}"], "f")
    rng = np.random.default_rng(0)
    singles = rng.integers(0, 0x7F7FFFFF, 50_000, np.uint32).view(np.float32)
    ties = (singles.astype(float) + np.nextafter(singles, np.float32(np.inf))) / 2
    edges = [0, 1e-46, 2**-126, 1 - 2**-25, 2 - 2**-24, 3.4028235e38, 3.5e38, np.inf, np.nan]
    near = [np.nextafter(ties, 0), np.nextafter(ties, np.inf), ties * rng.random(len(ties))]
    given = np.concatenate([singles, ties, *near, edges])
    given = np.concatenate([given, -given])
    with np.errstate(over="ignore"):
        want = given.astype(np.float32).astype(float)
    assert_same(np.array([rounded(kind(x)) for x in given]), want)
    assert np.signbit(rounded(kind(-0.0)))
