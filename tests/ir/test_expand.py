"""Scans, `@` and the reproducible functions are whole before the pass `expand`, and gone after."""

import textwrap
from dataclasses import replace

import gk
import numpy as np
import pytest
from gk.dsl import ir
from gk.dsl.checker import reproducible
from gk.dsl.ir import effects, ops, walk
from gk.dsl.ir.show import show
from gk.dsl.ir.verify import verify
from gk.dsl.types import F64


@pytest.fixture
def around_expand(monkeypatch):
    """Compiles a file's one kernel, and gives its IR before and after the pass."""
    expand, seen = reproducible.expand, []

    def spy(kernel, math):
        seen.append((kernel, expand(kernel, math)))
        return seen[-1][1]

    def compiled(text, **options):
        gk.compile(textwrap.dedent(text), device="reference", **options)
        return seen[-1]

    monkeypatch.setattr(reproducible, "expand", spy)
    return compiled


PRODUCT = """
    kernel f(a: f32[n, k], b: f32[m, k]) -> f32[n, m]:
        return a @ b.T
"""


def test_a_product(around_expand):
    before, after = around_expand(PRODUCT)
    (product,) = walk.find(before.body, ir.Composite)
    assert product.operands[0] is before.params[0]
    assert effects.written(product.setup) == {product.operands[1]}
    assert [result.rank for result in product.results] == [2]
    assert " = matmul(a, operand):" in show(before)
    assert not walk.holds(after.body, ir.Composite)
    assert "operand" not in show(after)


def test_a_scan_inside_a_loop(around_expand):
    before, after = around_expand("""
        kernel f(a: i32[n, k, m], out: mut i32[n, k, m]):
            for i in parallel(n):
                out[i] = scan(max, a[i] + 1, axis=1, exclusive=True)
    """)
    assert "scanned = exclusive_scan(operand, max, axis=1):" in show(before)
    assert not walk.holds(after.body, ir.Composite)


def test_a_product_of_fixed_arrays_is_plain_arithmetic(around_expand):
    before, _ = around_expand("""
        kernel f(out: mut f32[n, 2], x: f32):
            out[0] = [[x, 1], [2, x]] @ [x, x]
    """)
    assert not walk.holds(before.body, ir.Composite)


def test_untyped_operands_are_as_wide_as_the_result(around_expand):
    before, _ = around_expand("""
        kernel f(out: mut f64[n]):
            out[:] = scan(add, arange(n) * 0.1)
    """)
    (scan,) = walk.find(before.body, ir.Composite)
    assert scan.operands[0].type is scan.reducer.type is scan.results[0].type is F64


def test_a_pass_can_run_other_code_on_the_operands(monkeypatch):
    def twice_the_second_operand(node):
        if not isinstance(node, ir.Composite):
            return node
        (result,), operand = node.results, node.operands[1]
        shape = next(a.shape for a in walk.find(node.setup, ir.Alloc) if a.buffer is operand)
        axes = tuple(ir.Axis(ir.Var(size.type, "i"), size) for size in shape)
        index = tuple(axis.var for axis in axes)
        item = ir.Load(operand.type, operand, index)
        store = ir.Store(result, index, ir.Op(item.type, "add", (item, item)))
        return *node.setup, ir.Alloc(result, shape), ir.Nest(axes, (store,))

    def expand(kernel, math):
        return replace(kernel, body=walk.rewrite(kernel.body, twice_the_second_operand))

    monkeypatch.setattr(reproducible, "expand", expand)
    module = gk.compile(textwrap.dedent(PRODUCT), device="reference")
    b = np.arange(9, dtype=np.float32).reshape(3, 3)
    np.testing.assert_array_equal(np.asarray(module.f(b, b)), 2 * b.T)


def test_the_verifier_knows_a_composite(around_expand):
    before, _ = around_expand(PRODUCT)

    def broken(**fields):
        def change(node):
            return replace(node, **fields) if isinstance(node, ir.Composite) else node

        return replace(before, body=walk.rewrite(before.body, change))

    verify(before)
    with pytest.raises(AssertionError, match="operand is not in scope"):
        verify(broken(setup=()))
    with pytest.raises(AssertionError, match="scan has bad operands"):
        verify(broken(op="scan"))


def vendors_operations(kernel):
    code = kernel.body, *(function.body for function in walk.functions(kernel.body))
    return {op.name for op in walk.find(code, ir.Op) if ops.is_vendors(op.name)}


@pytest.mark.parametrize("math", ["ieee", "reproducible"])
def test_functions(around_expand, math):
    text = """
        @reduction(identity=0)
        def length(a: f32, b: f32) -> f32:
            return hypot(a, b)

        def wave(x: f32) -> f32:
            return sin(x)

        kernel f(x: f32[n], h: mut f16[n]) -> f32:
            h[:] = exp(h)
            return reduce(length, wave(x))
    """
    before, after = around_expand(text, math=math)
    assert vendors_operations(before) == {"exp", "hypot", "sin"}
    assert vendors_operations(after) == ({"exp", "hypot", "sin"} if math == "ieee" else set())
