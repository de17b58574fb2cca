"""Races that are compile errors, loops that must still compile, and what becomes of updates."""

import itertools
import re
import textwrap
import time

import gk
import numpy as np
import pytest
from gk.codegen.planning.planner import optimise
from gk.dsl import ir
from gk.dsl.analysis.ownership import Definitions, Ownership
from gk.dsl.ir import build, walk
from gk.dsl.ir.show import show
from gk.dsl.program import Program
from gk.dsl.signature import Options
from harness import ROOT

HEAD = """
struct P:
    a: f32
    b: f32
    v: f32[2]

const OFFSETS = [-1, 1]

def wrapped(i: int, n: int) -> int:
    if i < 0:
        return i + n
    return i

def shift(row: mut f32[k], j: int):
    row[j] = row[j - 1]

kernel f(u: mut f32[n], x: mut f32[n, m], tmp: mut f32[m], flat: mut f32[size], p: mut P[n],
         both: mut f32[2 * n], z: mut c64[n], at: int[n], s: int, t: int, flag: bool):
"""


def source(body):
    return HEAD + textwrap.indent(body, "    ").replace("par:", "for i in parallel(n):") + "\n"


def compiled(body):
    return gk.compile(source(body), device="reference")


RACES = [
    "par:\n u[i] = u[n - 1 - i]",
    "par:\n u[i] = u[(i - 1) % n]",
    "par:\n if i > 0:\n  u[i] = u[i - 1]",
    "par:\n if i == 0:\n  continue\n u[i] = u[i - 1]",
    "par:\n u[i] = u[i - 1] if i > 0 else 0",
    "par:\n u[i] = u[max(i - 1, 0)]",
    "par:\n u[i] = u[wrapped(i - 1, n)]",
    "par:\n j = i - 1\n if j < 0:\n  j += n\n u[i] = u[j]",
    "par:\n u[i] -= sum(u)",
    "par:\n u[i] /= u[0]",
    "par:\n tmp[:] = x[i]\n u[i] = sum(tmp)",
    "own = zeros(m, f32)\npar:\n own[:] = x[i]\n u[i] = sum(own)",
    "par:\n for j in range(m):\n  tmp[j] = x[i, j]",
    "par:\n for j in range(i):\n  u[i] += u[j]",
    "par:\n for d in range(2):\n  u[i] += u[(i + OFFSETS[d]) % n]",
    "par:\n u[i // 2] = 1",
    "par:\n u[i % 100] = 1",
    "par:\n u[i] = u[i ^ 1]",
    "par:\n u[i] = u[(i + n // 3) % n]",
    "par:\n u[i] = flip(u)[i]",
    "par:\n u[i] = roll(u, 1)[i]",
    "par:\n if i >= 5000:\n  u[i] = u[i - 5000]",
    "par:\n if flag and i > 0:\n  u[i] = u[i - 1]",
    "par:\n if s == 1 and i > 0:\n  u[i] = u[i - 1]",
    "par:\n if i == 0 or i == n - 1:\n  tmp[0] = u[i]",
    "par:\n p[i].a = p[n - 1 - i].a",
    "par:\n p[i] = P(p[(i + 1) % n].b, 0, [0, 0])",
    "par:\n p[i].v[1] = sum(p[(i + 1) % n].v)",
    "par:\n last = tmp[0]\n tmp[0] = u[i]\n u[i] = last",
    "par:\n x[i] = x[n - 1 - i]",
    "par:\n x[i] -= x[0]",
    "par:\n both[i] = 1\n both[i + n - 1] = 2",
    "par:\n for j in parallel(range(1, m)):\n  shift(x[i], j)",
    "par:\n for j in parallel(m):\n  x[i, j] = x[i, m - 1 - j]",
    "par:\n own = copy(x[i])\n for j in parallel(m):\n  own[j] = own[(j + 1) % m]\n x[i] = own",
    "par:\n for j in range(m):\n  flat[i * (m - 1) + j] = 1",
    "par:\n for j in range(4):\n  flat[3 * i + j] = 1",
    "for i in parallel(s):\n u[i] = u[(i + 1) % s]",
    "for i in parallel(range(s, t)):\n u[i] = u[i - 1]",
    "for i in parallel(range(2, n, 2)):\n u[i] = u[i - 2]",
    "for i in parallel(n // 2):\n u[2 * i] = u[i]",
    "for i, j in parallel(n, m):\n flat[i + j] = x[i, j]",
    "for i, j in parallel(range(1, n), m):\n flat[i * m + j] = flat[(i - 1) * m + j]",
    "for i, j in parallel(range(1000, n), m):\n x[i, j] = x[i - 1000, j]",
    "for i, j in parallel(range(1, n), range(1, m)):\n if (i + j) % 2 == s:\n"
    "  x[i, j] = x[i - 1, j - 1]",
    "v = u[1:]\nfor i in parallel(n - 1):\n v[i] = u[i]",
    "a, b = u, zeros(n, f32)\nfor step in range(s):\n par:\n  b[i] = b[(i + 1) % n]\n a, b = b, a",
    "d = 1\nwhile d < n:\n par:\n  if i >= d:\n   u[i] += u[i - d]\n d *= 2",
    "while u[0] > 0:\n par:\n  u[i] = u[n - 1 - i]",
    "for k in range(n):\n par:\n  x[i, 0] -= x[k, 0]",
]

SAFE = [
    "for i in parallel(range(1, n - 1)):\n if i % 2 == s:\n  u[i] = u[i - 1] + u[i + 1]",
    "for c in range(2):\n par:\n  if i % 2 == c:\n   u[i] = u[(i - 1) % n] + u[(i + 1) % n]",
    "for c in range(5):\n par:\n  if i % 5 == c:\n   u[i] = u[(i - 2) % n] + u[(i + 1) % n]",
    "for i in parallel(range(1 + s, n - 1, 2)):\n u[i] = u[i - 1] + u[i + 1]",
    "for i, j in parallel(range(1, n - 1), range(1, m - 1)):\n if (i + j) % 2 == s:\n"
    "  x[i, j] = x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1]",
    "for i in parallel(n // 2):\n u[i], u[n - 1 - i] = u[n - 1 - i], u[i]",
    "for i, j in parallel(n, n):\n if i < j:\n  x[i, j], x[j, i] = x[j, i], x[i, j]",
    "par:\n j = i ^ s\n if j > i and u[i] > u[j]:\n  u[i], u[j] = u[j], u[i]",
    "par:\n if i == s:\n  tmp[0] = u[i]",
    "par:\n if i == s:\n  u[i] = 0\n else:\n  x[i, 0] = u[t]",
    "par:\n if at[i] == 0:\n  tmp[0] = u[i]",
    "par:\n if at[i] != 0:\n  continue\n tmp[0] = u[i]",
    "par:\n u[at[i]] = u[i]",
    "par:\n p[i].a = p[n - 1 - i].b",
    "par:\n p[i].v[0] = p[n - 1 - i].v[1]",
    "par:\n both[i] = both[2 * n - 1 - i]",
    "par:\n own = zeros(m, f32)\n own[:] = x[i]\n u[i] = sum(own)",
    "par:\n for j in range(1, m):\n  shift(x[i], j)",
    "par:\n for j in range(m):\n  if i * m + j < size:\n   flat[i * m + j] = 1\n  else:\n   break",
    "for k in range(n):\n for i, j in parallel(range(k + 1, n), range(k + 1, m)):\n"
    "  x[i, j] -= x[i, k] * x[k, j]",
    "a, b = u, zeros(n, f32)\nfor step in range(s):\n par:\n  b[i] = a[(i + 1) % n]\n a, b = b, a",
    "d = n // 2\nwhile d > 0:\n for i in parallel(d):\n  u[i] += u[i + d]\n d //= 2",
    # These do not race for some arguments or sizes.
    "for i in parallel(s):\n u[i] = u[i + t]",
    "for i in parallel(s):\n u[i] = u[n - 1 - i]",
    "for i in parallel(range(s, n)):\n u[i] = u[0]",
    "par:\n flat[i * s] = u[i]",
    "par:\n flat[i & s] = u[i]",
    "par:\n flat[i * s] *= 2\n u[i] = flat[i * s]",
    "par:\n if t == 2:\n  flat[i // s] = u[i]",
    "par:\n if t == 0 and not flag:\n  flat[i * s] = u[i]",
    "par:\n flat[i % size] = u[i]",
    "par:\n flat[(i * 6 + s) % n] = u[i]",
    "par:\n flat[i] = flat[size - 1 - i]",
    "for i, j in parallel(n, m):\n flat[3 * i + j] = x[i, j]",
    "for i, j, k in parallel(n, m, m):\n flat[i * s + j * t + k] = x[i, j]",
    "assert n <= 4\npar:\n flat[i] = flat[i + 4]",
    "assert m == 1\nfor i, j in parallel(n, m):\n u[i] = x[i, j]",
    "if n > 8:\n raise ValueError('too long')\npar:\n flat[i % 8] = u[i]",
    "if m == 1:\n for i, j in parallel(n, m):\n  u[i] = x[i, j]",
]


@pytest.mark.parametrize("body", RACES)
def test_a_race_is_an_error_that_names_two_iterations(body):
    with pytest.raises(gk.CompileError) as caught:
        compiled(body)
    message = caught.value.diagnostics[0].message
    first, second = re.findall(r"\((i=[^)]*)\)", message)
    assert message.startswith("race: ")
    assert first != second


@pytest.mark.parametrize("body", SAFE)
def test_a_loop_that_need_not_race_compiles(body):
    assert callable(compiled(body).f)


def test_the_message_gives_an_example():
    with pytest.raises(gk.CompileError) as caught:
        compiled(RACES[0])
    assert caught.value.diagnostics[0].message == (
        "race: one iteration writes an element of 'u' that another reads on line 20: "
        "with n = 16, iteration (i=0) writes u[0], and (i=15) reads it"
    )


# Updates


def writes(statement, **options):
    """The kinds of write that a statement in a parallel loop becomes."""
    text = source(f"par:\n {statement}")
    program = Program.from_text(text, "t.gk", Options(**options), ROOT / "stdlib", None)
    text = show(optimise(program.specialise("f", program.sample_arguments("f", {}, {})), []))
    return sorted(set(re.findall(r"scatter_\w+|atomic_cas", text)))


@pytest.mark.parametrize(
    ("statement", "kinds"),
    [
        ("u[i] = 3 * u[i] + 1", []),
        ("x[i] = x[i] * 2", []),
        ("x[i, at[i]] *= 3", []),
        ("for j in range(m):\n  flat[i * m + j] *= 3", []),
        ("for j in range(8 * i, min(8 * i + 8, size)):\n  flat[j] *= 3", []),
        ("flat[8 * i : min(8 * i + 8, size)] *= 3", []),
        ("x[i // m, i % m] *= 3", []),
        ("flat[i // 4 * 8 + i % 4] *= 3", []),
        ("for j in range(8 * i, min(8 * i + 9, size)):\n  flat[j] *= 3", ["atomic_cas"]),
        ("x[i // 4, i % 3] *= 3", ["atomic_cas"]),
        ("both[i] *= 2\n both[n + i] *= 3", []),
        ("flat[2 * i] *= 2\n flat[2 * i + 1] *= 3", []),
        ("p[i].v *= 2\n p[at[i]].a += 1", ["scatter_add"]),
        ("u[at[i]] = 1 + u[at[i]] - tmp[0]", ["scatter_add"]),
        ("j = at[i]\n u[j] = maximum(u[at[i]], 2)", ["scatter_max"]),
        ("tmp[:] = tmp + 1", ["scatter_add"]),
        ("z[at[i]] = 1 + z[at[i]] + 1j", ["scatter_add"]),
        ("u[at[i]] = 1 - u[at[i]]", ["atomic_cas"]),
        ("u[i // 1000] *= 3", ["atomic_cas"]),
    ],
)
def test_an_update_is_no_dearer_than_it_must_be(statement, kinds):
    assert writes(statement) == kinds


@pytest.mark.parametrize(
    "statement",
    [
        "z[at[i]] *= 1 + 2j",
        "z[i % 3] *= 1 + 2j",
        "x[at[i]] /= sum(x[at[i]])",
        "x[at[i]] = x[at[i], ::-1]",
        "if u[i] > 0:\n  z[0] *= 1 + 2j",
        "p[at[i]] = P(p[at[i]].b, p[at[i]].a, [0, 0])",
    ],
)
def test_an_update_of_several_scalars_at_once_is_an_error(statement):
    with pytest.raises(gk.CompileError, match=r"(?s)cannot be atomic.*second statement"):
        writes(statement)


@pytest.mark.parametrize(
    "statement",
    [
        "z[i ^ 1] *= 1j",
        "old = z[at[i]]\n z[at[i]] = old * 1j",
        "x[i ^ 1] = x[i ^ 1, ::-1]",
        "x[at[i], :2] = x[at[i], 2:4]",
        "old = copy(x[at[i]])\n x[at[i]] = old / sum(old)",
    ],
)
def test_but_not_if_iterations_do_not_meet_or_the_program_says_so(statement):
    assert writes(statement) == []


@pytest.mark.parametrize(
    "statement",
    [
        "u[at[i]] *= x[i, 0]",
        "u[at[i]] = u[at[i]] / 2 + i",
        "if u[i] > 0:\n  tmp[0] *= u[i]",
        "u[at[i]] *= 3\n u[at[i]] += 1",
    ],
)
def test_the_reproducible_mode_refuses_updates_whose_order_matters(statement):
    with pytest.raises(gk.CompileError, match='their order, so math="reproducible" refuses it'):
        writes(statement, math="reproducible")


def test_the_reproducible_mode_takes_the_others(device):
    text = """
kernel f(k: i32[n], x: f32[n], a: mut f32[3, m], b: mut i32[m], c: mut f32[n]):
    for i in parallel(n):
        a[0, k[i]] = fmax(a[0, k[i]], x[i])
        a[1, k[i]] = a[1, k[i]] * 0.5 + 1
        b[k[i]] *= 2 * k[i] + 1
        c[i ^ 1] *= x[i]
    for i in parallel(n):
        a[2, k[i]] = 1 + a[2, k[i]] + x[i]
"""
    k, x = np.arange(12, dtype=np.int32) % 3, np.arange(12, dtype=np.float32)
    a, b, c = np.zeros((3, 3), np.float32), np.ones(3, np.int32), np.ones(12, np.float32)
    gk.compile(text, device=device, math="reproducible").f(k, x, a, b, c)
    assert a.tolist() == [[9, 10, 11], [1.875] * 3, [22, 26, 30]]
    assert b.tolist() == [1, 3**4, 5**4]
    assert c.tolist() == x[np.arange(12) ^ 1].tolist()


def sanitized(statement, k, a):
    text = f"kernel f(k: int[n], a: mut int[m]):\n    for i in parallel(n):\n        {statement}\n"
    gk.compile(text, device="reference", sanitize=True).f(k, a)


def test_the_sanitizer_accepts_an_update_with_many_collisions():
    k, a = np.arange(200_000) % 200, np.zeros(200, np.int64)
    start = time.process_time()
    sanitized("a[k[i]] = (a[k[i]] + 1) % 7", k, a)
    assert time.process_time() - start < 10
    assert a.tolist() == [1000 % 7] * 200


def test_the_sanitizer_reports_an_update_that_is_split():
    with pytest.raises(gk.SanitizerError, match=r"race on a\[0\]"):
        sanitized("t = a[k[i]]\n        a[k[i]] = t + 1", np.zeros(2, int), np.zeros(1, int))


def test_the_sanitizer_accepts_a_repeated_index():
    text = "kernel f(k: int[n], a: mut int[m], b: mut int[m]):\n    a[k] = k + arange(n)\n"
    a, b = np.zeros(2, int), np.zeros(2, int)
    module = gk.compile(text + "    b[k] += 1\n", device="reference", sanitize=True)
    module.f(np.array([1, 1, 0, 1]), a, b)
    assert (a.tolist(), b.tolist()) == ([2, 4], [1, 1])


def test_iterations_that_are_proved_apart_never_meet():
    """Random subscripts, against a count of the visits to each element."""
    rng, proved = np.random.default_rng(0), 0
    terms = [
        "i",
        "j",
        "k",
        "i // 2",
        "i % 2",
        "i % s",
        "i // s",
        "(i + j) % 2",
        "(i & 1)",
        "1",
        "s",
    ]
    factors = ["0", "0", "1", "-1", "2", "3", "4", "-4", "6", "12", "s", "m"]
    loops = ["2", "m", "i, i + 2", "3 * i, min(3 * i + 3, 8)", "i, 9, s", "2, 0, -1", "s - 2"]

    def subscript():
        return " + ".join(f"{rng.choice(factors)} * ({rng.choice(terms)})" for _ in range(3))

    for _ in range(150):
        first = subscript()
        extra = f"{rng.choice(factors)} * ({rng.choice(terms)})"
        places = [first, f"{first} + {extra}"][: rng.integers(1, 3)]
        loop, width = rng.choice(loops), rng.choice(["1", "1", "m"])
        text = "kernel f(a: mut int[size], n: int, m: int, s: int):\n"
        text += f" for i, j in parallel(n, {width}):\n  for k in range({loop}):\n"
        text += "".join(f"   a[{place}] += 1\n" for place in places)
        program = Program.from_text(text, "t.gk", Options(checks=False), ROOT / "stdlib", None)
        kernel = program.specialise("f", program.sample_arguments("f", {}, {}))
        [nest] = walk.find(kernel.body, ir.Nest)
        ownership = Ownership(nest, Definitions(kernel.body))
        apart = ownership.apart(list(walk.find(nest, ir.Scatter)))
        lets = {let.var: let.value for let in kernel.body if isinstance(let, ir.Let)}
        for _ in lets:
            apart = walk.substitute(apart, lets)
        for n, m, s in itertools.product((2, 5), (1, 3), (-2, 1, 2, 7)):
            given = dict(zip(kernel.params[1:], map(build.index, (n, m, s)), strict=True))
            if walk.rewrite(walk.substitute(apart, given), build.refold) == build.TRUE:
                proved, owners, names = proved + 1, {}, {"m": m, "s": s}
                for i, j in itertools.product(range(n), range(eval(width, names))):
                    for k, place in itertools.product(
                        eval(f"range({loop})", names | {"i": i}), places
                    ):
                        element = eval(place, names | {"i": i, "j": j, "k": k})
                        assert owners.setdefault(element, (i, j)) == (i, j), (text, n, m, s)
    assert proved > 50
