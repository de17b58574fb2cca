"""What the checker refuses, and how large a program it takes."""

import gk
import numpy as np
import pytest
from gk.dsl import program, syntax
from gk.dsl.ir import walk
from gk.dsl.signature import Options, ValueArg
from gk.dsl.syntax import parser, source
from gk.dsl.types import F32
from harness import ROOT
from on_reference import body_of, load

# Size


def test_a_flat_sum_compiles():
    scalars, arrays = " + ".join(["x[0]"] * 5000), " + ".join(["x"] * 1000)
    m = load(f"kernel f(x: int[n]) -> (int, int[n]):\n    return {scalars}, {arrays}")
    assert m.f(np.array([2])) == (10_000, [2000])


def test_the_deepest_nesting_compiles():
    blocks = "".join(f"{' ' * k}if a > {k}:\n" for k in range(1, 99))
    value = "(a + " * 99 + "1" + ")" * 99
    m = load(f"kernel f(a: int) -> int:\n{blocks}{' ' * 99}return {value}\n return 0")
    assert (m.f(100), m.f(50)) == (9901, 0)


def chain_of_helpers(parameter, length):
    text = f"def h0(x: {parameter}):\n    return x + 1\n"
    text += "".join(
        f"def h{k}(x: {parameter}):\n    return h{k - 1}(x) * h{k - 1}(x)\n"
        for k in range(1, length + 1)
    )
    return f"{text}kernel f(x: {parameter}) -> f32:\n    return sum(h{length}(x))\n"


def test_helpers_on_values_are_shared():
    body = body_of(chain_of_helpers("f32", 15), ValueArg(F32))
    assert len(walk.functions(body)) == 17  # with `sum`


def test_inlining_has_a_limit():
    with pytest.raises(gk.CompileError, match="inlined calls"):
        load(chain_of_helpers("f32[n]", 30))


# Refusals


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("y = 1 // 0", "divides by zero"),
        ("y = 9 ** 9 ** 9", "too large"),
        ("print(10**5000)", "too large"),
        pytest.param("print(0x" + "f" * 5000 + ")", "too large", id="a long literal"),
        ("y = complex(10**400, 0)", "does not fit"),
        ("y = where(True, 10**400, 1.0)", "does not fit"),
        ("y = (1, 2) * 2**62", "10,000 items"),
        ("if k: y: f32[m] = x[:k]\n    z = m", "may not have been assigned"),
        ("y = u8(300)", "does not fit"),
        ("y = 1 if x[0] else 2", "condition must be"),
        ("y = 1 if x > 0 else 2", "cannot be an array"),
        ("y = x[x > 0]", "must hold integers"),
        ("y = x[::0]", "step cannot be zero"),
        ("y = sum(x, axis=1)", "axis 1 is out of bounds"),
        ("y = sum(x, axis=k)", "known only at run time"),
        ("y = x @ k", "at least one axis"),
        ("y = zeros((1,) * 17)", "16 axes"),
        ("y = x[" + "None, " * 16 + "]", "16 axes"),
        ("y = reduce(sqrt, x)", "expected a reduction"),
        ("y = zeros(3, f32); y = zeros(4, f32)", "rebound to shape (4,)"),
        ("y = x; y = zeros(n, i32)", "same type and shape"),
        ("y = x; y = 0", "y[...] = "),
        ("y = 0; y = x", "holds a single value"),
        ("y = u64(1); y = k", "has one type"),
        ("y: i32 = 1; y = 0.5", "expected i32"),
        ("y = [1, 2]; y = [1, 2, 3]", "has one type"),
        ("y, z = k", "cannot unpack"),
        ("y = x if k else 0", "chooses between"),
        ("y = k[0]", "only an array"),
        ("y = x.shap", "did you mean `shape`"),
        ("y = float(k)", "`real`"),
        ("y = k()", "can be called"),
        ("y = clip(k, lo=1)", "wrong arguments"),
        ("y = 1j < k", "does not work on"),
        ("x[1:][0] += 1", "not marked `mut`"),
        ("(x + 1)[0] = 1", "cannot assign"),
        ("atomic_add(k, 1)", "needs an element"),
        ("break", "not in a loop"),
        ("raise ValueError('no')", "no"),
        ("raise KeyError('no')", "only `ValueError"),
        ("return k", "returns nothing"),
        ("for i in x: pass", "range"),
        ("for i in range(k): y = i\n    z = y", "may not have been assigned"),
        ("T = f32\n    if k: T = f64", "at run time"),
        ("y = x\n    for i in parallel(n): y = x", "outside this parallel loop"),
    ],
)
def test_refusals(body, text):
    with pytest.raises(gk.CompileError) as caught:
        load(f"kernel f(x: f32[n], k: int):\n    {body}\n")
    (diagnostic,) = caught.value.diagnostics
    assert text in f"{diagnostic.message} {diagnostic.help}"
    assert diagnostic.span.source.name == "<source>"
    assert diagnostic.span.line == 2 + body.count("\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def g(x: f32) -> f32:\n    return x.y", "no attribute `y`"),
        ("def g(x: f32) -> f32:\n    if x > 0:\n        return x", "without returning"),
        ("def g[T](x: T):\n    return y", "`y` is not defined"),
        ("def g[T](x: f32):\n    pass", "gives the type `T`"),
        ("def g[T](x: T):\n    return h(x)\ndef h[T](x: T):\n    return g(x)", "recursive"),
        ("const A = B\nconst B = A", "in terms of itself"),
        ("struct S:\n    s: S", "in terms of itself"),
        ("struct S:\n    a: i32 = 0.5", "expected i32"),
        ("uniform g: f32 = 1\nconst A = g", "compile time"),
        ("const A = zeros(2**40)", "16 MB"),
        ("const N = 2\nkernel f():\n    for i in range(3):\n        N = N * 2", "loop reads"),
        ("uniform g: int\nkernel f():\n    while g:\n        g = 0", "loop reads"),
        ("def g(r: const):\n    pass\nkernel f(k: int):\n    g(range(k))", "only at run time"),
        ("kernel f(x: i32[n] = [0.5]):\n    pass", "expected i32"),
        ("const A = 1\nconst A = 2", "already defined"),
        ("kernel f(a: mut f32):\n    pass", "cannot take it as `mut`"),
        ("@reduction(identity=0.5)\ndef g(a: i32, b: i32):\n    return a", "expected i32"),
        ("@reduction(0, exact=1)\ndef g(a: i32, b: i32):\n    return a", "`exact` must be True"),
        (
            "@reduction(0, False, exact=True)\ndef g(a: i32, b: i32):\n    return a",
            "is commutative",
        ),
        ("@reduction(identity=0)\ndef g(a: i32):\n    return a", "(a: T, b: T)"),
        ("@inline\ndef g(a: i32):\n    return a", "only decorator"),
        ("from std.reduce import summ", "did you mean `sum`"),
    ],
)
def test_declarations_are_checked_at_load(text, message):
    with pytest.raises(gk.CompileError) as caught:
        load(text)
    assert message in str(caught.value)
    assert len(caught.value.diagnostics) == 1


@pytest.mark.parametrize("path", sorted((ROOT / "stdlib").glob("*.gk")), ids=lambda path: path.name)
def test_library_files_parse_alike_in_pieces(path):
    whole = parser.parse(source.read(path, path.name)).declarations
    own = [node for node in whole if not isinstance(node, syntax.Import)]
    text = f"from std.{path.stem} import {own[0].name}"
    checked = program.Program.from_text(text, "t", Options(), ROOT / "stdlib", None)
    entries = checked.loader.modules[True, path.name].names
    assert entries.keys() == {node.name for node in whole}
    assert [(entries[n.name].node, entries[n.name].node.span.line) for n in own] == [
        (node, node.span.line) for node in own
    ]


def test_import_cycles_are_refused(tmp_path):
    (tmp_path / "a.gk").write_text("from b import B\nconst A = 1\n")
    (tmp_path / "b.gk").write_text("from a import A\nconst B = 2\n")
    with pytest.raises(gk.CompileError, match="cycle"):
        gk.load(tmp_path / "a.gk")
