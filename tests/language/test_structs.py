"""Structs have one layout: in NumPy, in C and on every device."""

import itertools
import shutil
import subprocess

import gk
import numpy as np
import pytest
from gk.cli import main
from harness import DTYPES, assert_same, raises
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

SCALARS = {"bool": np.bool_, **DTYPES}
SHAPES = st.sampled_from([(), (), (), (1,), (3,), (2, 3)])


def structs(members):
    """A struct is a list of fields: each a scalar's name or a struct, with a shape."""
    return st.lists(st.tuples(members, SHAPES), min_size=2, max_size=4)


SCALAR = st.sampled_from(list(SCALARS))
NESTED = structs(SCALAR | structs(SCALAR | structs(SCALAR)))


def declare(fields, declared):
    """Adds the struct, after those inside it, to `declared`: name to source and dtype."""
    lines, layout = [], []
    for k, (member, shape) in enumerate(fields):
        name = member if isinstance(member, str) else declare(member, declared)
        lines.append(f"    m{k}: {name}{list(shape) if shape else ''}\n")
        layout.append((f"m{k}", SCALARS.get(name) or declared[name][1], shape))
    name = f"S{len(declared)}"
    declared[name] = f"struct {name}:\n{''.join(lines)}\n", np.dtype(layout, align=True)
    return name


def literal(fields, names):
    """The struct's zero, given the names in the order that `declare` made them."""
    items = []
    for member, shape in fields:
        item = "False" if member == "bool" else "0"
        if not isinstance(member, str):
            item = literal(member, names)
        for length in reversed(shape):
            item = f"[{', '.join([item] * length)}]"
        items.append(item)
    return f"{next(names)}({', '.join(items)})"


def leaves(x, path=""):
    """For each field's last scalar, the way to it and its values in the 1-d array `x`."""
    if x.ndim > 1:
        last = [n - 1 for n in x.shape[1:]]
        yield from leaves(x[:, *last], f"{path}{last}")
    elif x.dtype.names:
        for name in x.dtype.names:
            yield from leaves(x[name], f"{path}.{name}")
    else:
        yield path, x


def randomise(x, rng):
    if x.dtype.names:
        for name in x.dtype.names:
            randomise(x[name], rng)
    elif x.dtype.kind == "b":
        x[...] = rng.integers(0, 2, x.shape)
    else:
        x[...] = np.frombuffer(rng.bytes(x.nbytes), x.dtype).reshape(x.shape)
    return x


# Each example compiles a kernel, so they are few, and shrinking them would take many minutes.
@pytest.mark.slow
@settings(max_examples=5, phases=[Phase.generate], derandomize=True)
@given(fields=NESTED)
def test_every_field_survives(any_device, fields):
    declared = {}
    top = declare(fields, declared)
    dtype = declared[top][1]
    x, out = randomise(np.zeros(7, dtype), np.random.default_rng(0)), np.zeros((4, 7), dtype)
    by_field = "".join(f"        out[3, i]{path} = x[i]{path}\n" for path, _ in leaves(x))
    module = gk.compile(
        "".join(source for source, _ in declared.values())
        + f"uniform shared: {top} = {literal(fields, iter(declared))}\n\n"
        f"kernel trip(value: {top}, x: {top}[n], out: mut {top}[4, n]) -> {top}:\n"
        f"    for i in parallel(n):\n"
        f"        out[0, i] = value\n"
        f"        out[1, i] = shared\n"
        f"        out[2, i] = x[n - 1 - i]\n{by_field}"
        f"    return x[1]\n",
        device=any_device,
    )
    assert getattr(module, top).dtype == dtype
    module.shared = x[3]
    result = module.trip(x[2], gk.asarray(x, device=any_device), out)
    assert_same(result, x[1])
    assert_same(out[:3], x[[[2] * 7, [3] * 7, range(6, -1, -1)]])
    for (path, got), (_, want) in zip(leaves(out[3]), leaves(x), strict=True):
        assert_same(got, want, path)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@settings(max_examples=15)
@given(fields=NESTED)
def test_c_agrees_on_the_layout(fields, tmp_path, capsys):
    declared = {}
    top = declare(fields, declared)
    kernel = f"kernel f(x: mut {top}[n], s: {top}):\n    for i in parallel(n):\n        x[i] = s\n"
    (tmp_path / "s.gk").write_text("".join(source for source, _ in declared.values()) + kernel)
    assert main(["dump", str(tmp_path / "s.gk"), "--target", "header"]) == 0
    (tmp_path / "s.h").write_text(capsys.readouterr().out)

    facts = {}
    for name, (_, dtype) in declared.items():
        facts[f"sizeof({name})"] = dtype.itemsize
        facts[f"_Alignof({name})"] = dtype.alignment
        for field, (member, offset) in dtype.fields.items():
            facts[f"offsetof({name}, {field})"] = offset
            facts[f"sizeof((({name} *)0)->{field})"] = member.itemsize
    prints = "".join(f'printf("%zu\\n", {fact});\n' for fact in facts)
    includes = '#include "s.h"\n#include "s.h"\n#include <stddef.h>\n#include <stdio.h>\n'
    (tmp_path / "s.c").write_text(f"{includes}int main(void) {{\n{prints}}}\n")
    subprocess.run(
        ["cc", "-std=c11", "-Wall", "-Werror", "s.c", "-o", "s"], cwd=tmp_path, check=True
    )
    printed = subprocess.run([tmp_path / "s"], capture_output=True, check=True).stdout
    assert dict(zip(facts, map(int, printed.split()), strict=True)) == facts


KNOWN = """
struct Padded:
    a: i32
    b: f64
    c: f32

struct Small:
    k: i16
    on: bool

struct Ray:
    t: f32
    along: f32[3]
    w: f32

struct Large:
    first: u8
    table: i32[1248]
    last: i16

struct Two:
    a: i32
    b: i32

kernel read(p: Padded, small: mut Small[n], one: Ray, two: Ray, large: Large, out: mut f64[n, 4]):
    for i in parallel(n):
        out[i, 0] = p.a + p.b + p.c
        out[i, 1] = small[i].k if small[i].on else -1
        out[i, 2] = one.t + one.along[i % 3] + one.w + two.t + two.along[i % 3] + two.w
        out[i, 3] = large.table[i] + large.first + large.last
        small[i].on = not small[i].on

kernel swap(x: mut Two[n]):
    for i in parallel(n):
        x[i] = Two(x[i].b, x[i].a)
"""


def test_known_layouts():
    m = gk.compile(KNOWN)
    assert [offset for _, offset in m.Padded.dtype.fields.values()] == [0, 8, 16]
    assert [s.dtype.itemsize for s in (m.Padded, m.Small, m.Ray, m.Large)] == [24, 4, 20, 5000]


def test_padding_bools_vectors_and_large_values(any_device):
    m = gk.compile(KNOWN, device=any_device)
    i = np.arange(1248)
    small = np.array(list(zip(i, itertools.cycle([True, False, False]))), m.Small.dtype)
    small = gk.asarray(small, device=any_device)
    rays = m.Ray(1, [2, 4, 8], 16), m.Ray(32, [64, 128, 256], 512)
    # No wait between the launches: each must see the large value of its own call.
    outs = [gk.zeros((1248, 4), np.float64, device=any_device) for _ in range(3)]
    for out, scale in zip(outs, (3, 3, 5), strict=True):
        m.read(m.Padded(1, 0.1, 4), small, *rays, m.Large(7, i * scale, -100), out)
    for k, (out, scale) in enumerate(zip(outs, (3, 3, 5), strict=True)):
        on = (i % 3 == 0) ^ (k == 1)
        columns = [np.full(1248, 1 + 0.1 + 4), np.where(on, i, -1), 561 + (66 << i % 3)]
        assert_same(out, np.stack([*columns, i * scale - 93], 1))


@pytest.mark.parametrize(
    "layout",
    [
        {"names": ["a", "b"], "formats": ["i4", "i4"], "offsets": [0, 8], "itemsize": 16},
        {"names": ["a", "b"], "formats": [">i4", "i4"], "offsets": [5, 1], "itemsize": 9},
    ],
    ids=["spaced", "packed"],
)
def test_records_at_other_offsets_are_repacked(device, layout):
    dtype = np.dtype(layout)
    raw, want = np.full((2, 5 * dtype.itemsize), 0xAB, np.uint8)
    x = raw.view(dtype)
    x["a"] = want.view(dtype)["b"] = np.arange(5)
    x["b"] = want.view(dtype)["a"] = np.arange(5) - 70_000
    gk.compile(KNOWN, device=device).swap(x)
    assert_same(raw, want)  # the bytes between the fields too


def test_records_with_other_fields_are_refused():
    swap = gk.compile(KNOWN, device="reference").swap
    for fields in [[("a", "i4"), ("c", "i4")], [("a", "i4"), ("b", "f4")], [("a", "i4")]]:
        with raises(TypeError, "x", "Two"):
            swap(np.zeros(3, fields))
