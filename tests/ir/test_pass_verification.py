"""With GK_VERIFY=1, a pass that breaks the program is caught, and named."""

from dataclasses import replace

import gk
import numpy as np
import pytest
from gk.codegen import lower
from gk.codegen.planning import fuse
from gk.dsl import ir
from gk.dsl.ir import walk

SOURCE = """
kernel f(x: f32[n, k], steps: int, out: mut f32[n]):
    for i in parallel(n):
        y = x[i] + 1
        for s in range(steps):
            y = y * 2
        out[i] = sum(y)
"""


def compile_for_cuda(source=SOURCE):
    kernel = gk.compile(source).f
    return kernel.dump(np.ones((3, 4), np.float32), 2, np.ones(3, np.float32), target="cuda")


def sink_the_first_write(body, notes):
    """Moves the nest that fills `y` to the end of its block."""

    def change(node):
        if not (isinstance(node, ir.Nest) and node.explicit):
            return node
        first = next(stmt for stmt in node.body if isinstance(stmt, ir.Nest))
        return replace(node, body=(*(stmt for stmt in node.body if stmt is not first), first))

    return walk.rewrite(body, change)


def test_a_read_through_a_view_before_the_write(monkeypatch):
    monkeypatch.setattr(fuse, "fuse", sink_the_first_write)
    with pytest.raises(AssertionError, match=r"pass `fuse`: y is read at .*:6.* before its"):
        compile_for_cuda()
    monkeypatch.delenv("GK_VERIFY")
    assert "__global__" in compile_for_cuda()


def test_a_pass_of_lowering(monkeypatch):
    def drop_lets(body):
        return walk.rewrite(body, lambda node: () if isinstance(node, ir.Let) else node)

    monkeypatch.setattr(lower, "_with_failures", drop_lets)
    with pytest.raises(AssertionError, match=r"pass `failures`.* is not in scope"):
        compile_for_cuda()


def test_a_program_may_itself_read_what_it_never_wrote():
    assert "__global__" in compile_for_cuda(SOURCE.replace("x[i] + 1", "empty(k, f32)"))
