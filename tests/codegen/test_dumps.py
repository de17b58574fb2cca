"""Generated source is for people too."""

import itertools
import re

import gk
import harness
import numpy as np
import pytest
from gk.cli import main
from gk.codegen.c.wrap import wrapped
from gk.codegen.dump import assumptions
from gk.codegen.lowering.facts import evaluate
from gk.dsl import ir
from gk.dsl.ir import build
from gk.dsl.ir.show import show
from gk.dsl.types import I64


@pytest.fixture
def dump(capsys):
    def run(name, *options):
        assert main(["dump", str(harness.ROOT / "examples" / name), "--target=cuda", *options]) == 0
        return capsys.readouterr().out

    return run


def test_a_stencil(dump):
    source = dump("heat.gk", "--kernel=step")
    assert "// Assumes m >= 18; n >= 18; " in source and ">= 0;" not in source.partition("{")[0]
    assert re.search(r"const float c,?  // p.alpha \* p.dt / \(p.dx \* p.dx\)", source)
    assert max(len(line) for line in source.splitlines() if "//" not in line) <= 100


def test_structs_and_helpers(dump):
    source = dump("nbody.gk")
    assert source.count("inline float gk_def_closeness") == 1 and "// nbody.gk:17" not in source
    assert "sizeof(struct Particle)" in source and "sizeof(struct Source)" not in source
    assert "p[i].position" in source and "pull[i" in source and " += " in source


def test_an_inlined_helper_is_quoted_by_its_statements(dump):
    source = dump("poisson.gk", "--kernel=restrict")
    assert ": around = u[" in source and ": def " not in source


def test_only_an_update_of_the_left_operand_is_shortened(real_device):
    text = """
kernel f(x: f32[n]) -> (f32, f32, f32):
    a, b, c = x[0], x[0], x[0]
    for i in range(n):
        a = a - (x[i] - 1)
        b = b - x[i] - 1
        c = c * x[i] + 1
    return a, b, c
"""
    f, x = gk.compile(text, device=real_device).f, np.float32([2, 3])
    assert f(x) == (-1, -5, 16)
    assert re.findall(r"\w+ [-*+]= ", re.sub("//.*", "", f.dump(x))) == ["a -= "]


def test_wrapping_changes_only_blanks_outside_strings():
    text = '"a, b + c" ' * 12
    line = f"    printf({text}, {' + '.join(['f(x, y) * z'] * 20)});"
    lines = wrapped(line).split("\n")
    assert len(lines) > 2 and " ".join(part.strip() for part in lines) == line.strip()
    assert any(text in part for part in lines)
    for kept in (f"#define x {line}", f"    // {line}"):
        assert wrapped(kept) == kept


def test_shortened_assumptions_say_the_same():
    n, k = ir.Var(I64, "n"), ir.Var(I64, "k")  # a size, and any integer
    op = build.op
    inner = op("max", op("sub", n, 2), 0)
    tests = [
        *(op("ge", value, 0) for value in (n, k, inner, op("mul", n, k), op("mul", n, inner))),
        op("ge", op("sub", op("sub", n, inner), 2), 0),
        op("ge", inner, 3),
        op("not", op("le", k, 2)),
        op("lt", k, 6),
        op("not", op("eq", op("mod", inner, 2), 0)),
    ]

    def holds(tests, values):
        return all(evaluate(test, {}, values).value for test in tests)

    points = [{n: a, k: b} for a, b in itertools.product(range(8), range(-2, 8))]
    for chosen in itertools.combinations(tests, 2):
        short = assumptions.simplified(chosen, {n})
        assert all(holds(chosen, point) == holds(short, point) for point in points)
    short = [show(test) for test in assumptions.simplified(tests, {n})]
    assert short == ["k >= 3", "n * k >= 0", "n >= 5", "k <= 5", "(n - 2) % 2 != 0"]


def test_arrays_of_a_tuple_assignment_keep_their_names(dump):
    source = dump("cavity.gk", "--kernel=velocities")
    assert "__restrict__ u," in source and "__restrict__ v," in source and "temporary" not in source
    text = "kernel f(n: int):\n    a, b = empty(n, u8), empty(n, u8)\n    print(a[0], b[0])\n"
    assert re.findall(r"(\w+): u8\[:\]", gk.compile(text).f.dump(1, target="ir")) == ["a", "b"]


def test_a_chosen_struct_is_no_bare_member_in_cuda():
    """NVRTC 13.0 crashes on `{c ? S{..} : S{..}}`, and the tests may have a later release."""
    module = gk.load(harness.ROOT / "tests/programs/regressions/chosen_members.gk")
    source = module.segments.dump(np.zeros(2, "f4"), np.zeros(2, "f4"), target="cuda")
    assert re.search(r"struct Segment s = \{gk_same_\w+\(", source)
