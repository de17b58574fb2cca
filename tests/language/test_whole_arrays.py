"""Random whole-array programs mean what NumPy's do, fused or not, on every device.

`GK_TEST_EXAMPLES=10` tries ten times as many programs.
"""

import contextlib
import functools
import itertools
import os
import zlib

import gk
import numpy as np
import pytest
from gk.codegen.planning import planner
from gk.dsl.interpreter import interpret
from gk.dsl.ir.verify import verify
from gk.dsl.program import Program
from gk.dsl.signature import ArrayArg, Options
from gk.dsl.types import I64
from gk.runtime import LIBRARY
from harness import assert_same, raises
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

EFFORT = int(os.environ.get("GK_TEST_EXAMPLES", "1"))

# A shape is a string with a letter for each axis: n, m, 1, or N and M for one less than n and m.
ARRAYS = {"a": "nm", "b": "mn", "c": "nn", "v": "n", "w": "m"}
SIGNATURE = "a: mut T[n, m], b: mut T[m, n], c: mut T[n, n], v: mut T[n], w: mut T[m]"
NUMPY = {
    **{name: getattr(np, name) for name in ("where", "roll", "minimum", "maximum", "reshape")},
    **{name: getattr(np, name) for name in ("sum", "cumulative_sum", "broadcast_to", "copy")},
    "mixed": lambda x, y: np.where(x > y, x - y, y * 2),
}
HELPER = """
def mixed[T](x: T, y: T) -> T:
    if x > y:
        return x - y
    return y * 2
"""


class Writer:
    """Draws lines that are both gk and NumPy."""

    def __init__(self, draw):
        self.draw, self.lines, self.names = draw, [], dict(ARRAYS)

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def shape(self):
        return "".join(self.pick(*"nmnmNM") for _ in range(self.pick(2, 1, 2)))

    def view(self, shape):
        """A view of some array, if there is one of this shape."""
        full = shape.lower().replace("1", "")
        found = [(name, False) for name, own in self.names.items() if own == full]
        found += [(name, True) for name, own in self.names.items() if own == full[::-1] != full[:1]]
        if not found:
            return None
        name, turned = self.pick(*found)
        cuts = {"1": ["None"], "n": [":", "::-1"], "N": ["1:", ":-1", ":0:-1", "-2::-1"]}
        cuts |= {"m": cuts["n"], "M": cuts["N"]}
        return f"{name}{'.T' * turned}[{', '.join(self.pick(*cuts[axis]) for axis in shape)}]"

    def leaf(self, shape):
        if not shape.strip("1"):
            return f"reshape(sum({self.view(self.pick(*'nm'))}), {(1,) * len(shape)})"
        if view := self.view(shape):
            return view
        ones = "1" * (len(shape) - 1)
        return f"({self.leaf(shape[0] + ones)} - {self.leaf(shape[1:])})"

    def smaller(self, shape):
        """A shape that broadcasts to this one."""
        kept = shape[self.pick(0, 0, len(shape) - 1) :]
        return "".join(self.pick(axis, axis, axis, "1") for axis in kept)

    def expression(self, shape, depth):
        def sub(shape=shape):
            return self.expression(shape, depth - 1)

        forms = ["leaf", *["binary"] * 4, "call", "where", "move", "move", "name", "name"]
        form = self.pick(*forms, "sum", "sum", "rare") if depth else "leaf"
        axis = self.pick(*range(len(shape)))
        if form == "binary":
            pair = [sub(), sub(self.smaller(shape))][:: self.pick(1, -1)]
            return f"({pair[0]} {self.pick(*'+-*')} {pair[1]})"
        if form == "call":
            return (
                f"{self.pick('mixed', 'minimum', 'maximum')}({sub()}, {sub(self.smaller(shape))})"
            )
        if form == "where":
            return f"where({sub(self.smaller(shape))} > 1, {sub()}, 3)"
        if form == "move":
            how = self.pick("turn", "flip", "roll", "cut")
            if how == "turn" and len(shape) == 2:
                return f"{sub(shape[::-1])}.T"
            if how == "roll":
                return f"roll({sub()}, {self.pick(1, -3)}, {axis})"
            if how == "cut" and shape[axis] in "NM":
                whole = shape[:axis] + shape[axis].lower() + shape[axis + 1 :]
                return f"{sub(whole)}[{':, ' * axis}{self.pick('1:', ':-1')}]"
            return f"{sub()}[{':, ' * axis}::-1]"
        if form == "name":
            value, name = sub(), f"t{len(self.lines)}"
            self.lines.append(f"{name} = {self.pick('copy({})', '2 * {}').format(value)}")
            self.names[name] = shape
            return name
        if form == "sum" and len(shape) < 3:
            gone = self.pick(*"nmM")
            if shape[axis] == "1":
                return f"sum({sub(shape[:axis] + gone + shape[axis + 1 :])}, {axis}, keepdims=True)"
            at = self.pick(*range(len(shape) + 1))
            return f"sum({sub(shape[:at] + gone + shape[at:])}, {at})"
        if form == "rare" and self.pick(True, False):
            return f"reshape({sub(shape[::-1])}, {self.leaf(shape)}.shape)"
        if form == "rare":
            return f"cumulative_sum({sub()}, axis={axis})"
        return self.leaf(shape)


@st.composite
def programs(draw):
    """Assignments to views of the arguments, which their right sides read too, then a result."""
    writer = Writer(draw)
    for _ in range(writer.pick(1, 2, 0)):
        shape = writer.shape()
        value = writer.expression(writer.pick(shape, shape, writer.smaller(shape)), 2)
        if target := writer.view(shape):
            writer.lines.append(f"{target} {writer.pick('=', '+=', '-=', '*=')} {value}")
    result = writer.expression(writer.shape(), 3)
    return [*writer.lines, f"return {writer.pick('{}', '{}', 'sum({})').format(result)}"]


def source(lines):
    body = "".join(f"    {line}\n" for line in lines)
    return f"{HELPER}\nkernel f[T]({SIGNATURE}) -> T[...]:\n{body}"


def inputs(n, m, dtype):
    rng = np.random.default_rng([n, m])
    shapes = [[{"n": n, "m": m}[axis] for axis in shape] for shape in ARRAYS.values()]
    return [rng.uniform(-9, 9, shape).astype(dtype) for shape in shapes]


def by_numpy(lines, arrays):
    names, arrays = dict(NUMPY), [x.copy() for x in arrays]
    exec(f"def f({', '.join(ARRAYS)}):\n" + "".join(f"    {line}\n" for line in lines), names)
    with np.errstate(all="ignore"):
        return (np.asarray(names["f"](*arrays)), *arrays)


def on_device(kernel, arrays, device, backwards=False):
    def place(x):
        if not backwards:
            return gk.asarray(x, device=device)
        return gk.asarray(x.T[::-1].copy(), device=device)[::-1].T

    arrays = [place(x) for x in arrays]
    return tuple(np.asarray(x) for x in (kernel(*arrays), *arrays))


@contextlib.contextmanager
def fusing(fuse):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "plan", functools.partial(planner.plan, fuse=fuse))
        yield


def for_programs(check, examples, name):
    """Each test draws its own programs, and the same ones on every run."""
    # Shrinking would compile hundreds of kernels, and the programs are short as they are.
    options = settings(max_examples=examples * EFFORT, database=None, phases=[Phase.generate])
    lengths = st.sampled_from([37, 5, 130, 2, 1, 0])
    long_enough = programs().filter(lambda lines: len("".join(lines)) > 100)
    run = given(long_enough, lengths, lengths, st.booleans())(check)
    seed(zlib.crc32(name.encode()))(options(run))()


@pytest.mark.slow
def test_the_checker_and_the_fuser():
    """On the interpreter, which needs no driver's compiler and so can try many more programs."""
    arguments = tuple(ArrayArg(I64, len(shape)) for shape in ARRAYS.values())

    def check(lines, n, m, _):
        program = Program.from_text(source(lines), "random.gk", Options(), LIBRARY, None)
        written = program.specialise("f", arguments)
        fused = planner.optimise(written, [])
        verify(fused)
        for kernel, shape in itertools.product((written, fused), [(n % 9, m % 9), (3, 4)]):
            arrays = inputs(*shape, np.int64)
            want = by_numpy(lines, arrays)
            assert_same((*interpret(kernel, arrays, {}, ()), *arrays), want)

    for_programs(check, 40, "interpreter")


@pytest.mark.slow
def test_integers_equal_numpy(device, request):
    def check(lines, n, m, backwards):
        arrays = inputs(n, m, np.int64)
        for fuse in (True, False):
            with fusing(fuse):
                got = on_device(gk.compile(source(lines)).f, arrays, device, backwards)
            assert_same(got, by_numpy(lines, arrays), f"with {fuse=}")

    for_programs(check, 2, request.node.name)


@pytest.mark.slow
def test_floats_equal_the_interpreter(small_device, request):
    def check(lines, n, m, backwards):
        arrays, kernel = inputs(n, m, np.float32), gk.compile(source(lines)).f
        want = on_device(kernel, arrays, "reference")
        assert_same(on_device(kernel, arrays, small_device, backwards), want)

    for_programs(check, 3, request.node.name)


SUMS = """
kernel f(a: f32[n, m], b: f32[m]) -> (f32, f32[m], f32[n]):
    d = (a - b) * (a - b)
    return sum(d), sum(d, axis=0), cumulative_sum(d[:, 1])
"""


@pytest.mark.slow
def test_float_sums_and_scans_have_the_same_bits_fused_or_not(real_device):
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((4100, 9), np.float32), rng.standard_normal(9, np.float32)
    want = gk.compile(SUMS, device="reference").f(*arrays)
    stored = []
    for fuse in (True, False):
        with fusing(fuse):
            kernel = gk.compile(SUMS, device=real_device).f
            assert_same(kernel(*arrays), want)
            stored.append(kernel.explain(*arrays).temporary_bytes)
    assert stored[0] < arrays[0].nbytes <= stored[1]


def test_a_mismatch_of_known_shapes_is_a_compile_error():
    with raises(gk.CompileError, "bad.gk:2", "(n, 3)", "(4,)"):
        gk.compile("kernel f(a: mut f32[n, 3], b: f32[4]):\n    a[:] = a + b\n", name="bad.gk")


MISMATCHES = """kernel f(a: mut f32[n, m], b: f32[k], c: mut f32[p]):
    a += 1
    a *= b
    c[1:] = b + a[0]
"""


def test_a_mismatch_at_launch_comes_before_any_write(device):
    kernel = gk.compile(MISMATCHES, name="bad.gk").f
    for k, p, *texts in [(4, 5, "bad.gk:3", "(2, 3)", "(4,)"), (3, 6, "bad.gk:4", "(3,)", "(5,)")]:
        a, b, c = (gk.zeros(shape, np.float32, device=device) for shape in ((2, 3), k, p))
        with raises(ValueError, *texts):
            kernel(a, b, c)
        assert_same(a, np.zeros((2, 3), np.float32))
