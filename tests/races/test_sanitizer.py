"""The sanitizer on source text: what it reports, in the user's names, and what it lets pass."""

import re
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
from gk import stdlib
from gk.dsl.errors import CompileError, SanitizerError
from gk.dsl.interpreter import interpret
from gk.dsl.ir.verify import verify
from gk.dsl.program import Program
from gk.dsl.signature import ArrayArg, Options, ValueArg
from gk.dsl.types import SCALARS

pytestmark = pytest.mark.filterwarnings("error")

PARTICLE = np.dtype([("x", "f4"), ("v", "f4", 3)], align=True)


def sanitized(source, *args):
    """Runs the kernel `k`. The first line of `source` is empty, and the next is line 1."""
    text = textwrap.dedent(source).removeprefix("\n")
    program = Program.from_text(text, "t.gk", Options(), Path(stdlib.__file__).parent, None)
    types = {type.dtype: type for type in SCALARS.values()}
    types |= {info.type.dtype: info.type for info in program.structs.values()}
    args = [np.asarray(arg) for arg in args]
    kinds = [ArrayArg(types[a.dtype], a.ndim) if a.ndim else ValueArg(types[a.dtype]) for a in args]
    kernel = program.specialise("k", tuple(kinds))
    verify(kernel)
    return interpret(kernel, args, {}, (), sanitize=True)


def report(source, *args):
    """The lines of the error, without the excerpts."""
    with pytest.raises(SanitizerError) as caught:
        sanitized(source, *args)
    return [line for line in str(caught.value).split("\n") if not line.startswith(" ")]


def ones(*shape):
    return np.ones(shape, np.float32)


# Races


def test_a_race_names_both_lines_the_element_and_both_iterations():
    source = """
        kernel k(u: mut f32[n, m], to: int[n]):
            for row, col in parallel(range(1, n), range(2, m, 3)):
                old = u[to[row], col]
                u[row, col] = old + 1
    """
    assert report(source, ones(4, 3), [0, 1, 2, 1]) == [
        "t.gk:4: race on u[1, 2]: iteration (row=1, col=2) writes it here",
        "t.gk:3: and iteration (row=3, col=2) reads it here",
    ]
    u = ones(4, 3)
    sanitized(source, u, [0, 0, 2, 0])
    assert u[:, 2].tolist() == [1, 2, 2, 2]


def test_two_writes_race_however_far_apart_and_whatever_they_write():
    source = """
        kernel k(flag: mut f32[1], n: int, at: int[2]):
            for i in parallel(n):
                if i == at[0] or i == at[1]:
                    flag[0] = 1
    """
    assert report(source, ones(1), 200_000, [5, 199_999]) == [
        "t.gk:4: race on flag[0]: iteration (i=199999) writes it here",
        "t.gk:4: and iteration (i=5) writes it here",
    ]


def test_a_variable_made_from_the_index_is_not_taken_for_it():
    source = """
        kernel k(u: mut f32[n]):
            for i in parallel(2):
                right = i + 1
                u[i] = u[right{}]
    """
    assert report(source.format(" * int(u[2])"), ones(3)) == [
        "t.gk:4: race on u[1]: iteration (i=1) writes it here",
        "t.gk:4: and iteration (i=0) reads it here",
    ]
    with pytest.raises(CompileError, match=r"t\.gk:4:.* race: .* 'u' that another reads on line 4"):
        sanitized(source.format(""), ones(3))


def test_each_scalar_of_a_struct_is_on_its_own():
    source = """
        struct Particle:
            x: f32
            v: f32[3]

        kernel k(p: mut Particle[n], seen: int):
            for i in parallel(n):
                p[i].v[1] = p[(i + 1) % n].x + p[(i + 1) % n].v[seen]
    """
    sanitized(source, np.zeros(2, PARTICLE), 2)
    assert "race on p[0].v[1]" in report(source, np.zeros(2, PARTICLE), 1)[0]


@pytest.mark.parametrize(
    ("statement", "verb"),
    [
        ("bins[x[i]] -= 2", None),
        ("t = atomic_add(bins[x[i]], 1)", None),
        ("bins[x[i]] |= 1", "updates (with or)"),
        ("bins[x[i]] = max(bins[x[i]], i)", "updates (with max)"),
        ("y[i] = bins[x[i]]", "reads"),
        ("bins[x[i]] = 0", "writes"),
    ],
)
def test_a_scatter_is_safe_only_against_its_own_operator(statement, verb):
    source = f"""
        kernel k(x: int[n], bins: mut int[m], y: mut int[n]):
            for i in parallel(n):
                bins[x[i]] += 1
                {statement}
    """
    args = [0, 1, 1], np.zeros(2, np.int64), np.zeros(3, np.int64)
    if verb is None:
        sanitized(source, *args)
        assert args[1].tolist() in ([-1, -2], [2, 4])
    else:
        ours, theirs = report(source, *args)
        assert ours.startswith("t.gk:4: race on bins[1]")
        assert ours.endswith(f"{verb} it here")
        assert theirs.endswith("updates (with add) it here")


def test_a_race_in_a_groups_own_array():
    source = """
        kernel k(x: mut f32[n, 4], shift: int):
            for r in parallel(range(1, n)):
                tile = zeros(4, f32)
                for j in parallel(4):
                    tile[j] = x[r, j]
                for c in parallel(4):
                    tile[c] = tile[(c + shift) % 4] * 2
                for j in parallel(4):
                    x[r, j] = tile[3 - j]
    """
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    sanitized(source, x, 0)
    assert x[2].tolist() == [22, 20, 18, 16]
    assert report(source, x, 1) == [
        "t.gk:7: race on tile[0]: iteration (r=1, c=0) writes it here",
        "t.gk:7: and iteration (r=1, c=3) reads it here",
    ]


def test_a_race_between_groups():
    source = """
        kernel k(y: mut f32[n], width: int):
            for g in parallel(2):
                for j in parallel(width):
                    y[4 * g + j] = 1
    """
    sanitized(source, ones(9), 4)
    ours, theirs = report(source, ones(9), 5)
    assert "race on y[4]" in ours
    assert sorted(re.findall(r"g=\d", ours + theirs)) == ["g=0", "g=1"]


def test_a_race_through_views_that_swap():
    source = """
        kernel k(a: mut f32[n], b: mut f32[n], rounds: int):
            u, v = a, b
            for t in range(rounds):
                for i in parallel(n):
                    v[i] = u[(i + 1) % n]
                u, v = v, u
                if t == 2:
                    v = u
    """
    sanitized(source, ones(4), ones(4), 3)
    assert report(source, ones(4), ones(4), 4)[0].startswith("t.gk:5: race on v[")


def test_red_black_in_place_and_overlapping_slices_do_not_race():
    source = """
        kernel k(u: mut f32[n]):
            for colour in range(2):
                for i in parallel(range(1, n - 1)):
                    if i % 2 == colour:
                        u[i] = u[i - 1] + u[i + 1]
            u[1:] += u[:-1]
    """
    u = ones(5)
    sanitized(source, u)
    assert u.tolist() == [1, 4, 5, 5, 4]


# Memory never written


def test_a_read_of_memory_never_written():
    source = """
        kernel k(x: f32[n], filled: int) -> f32:
            work = empty(n, f32)
            for i in parallel(filled):
                work[i] = x[i]
            total = f32(0)
            for i in parallel(n):
                total += work[i]
            return total
    """
    assert sanitized(source, ones(5), 5) == [5]
    assert report(source, ones(5), 3) == [
        "t.gk:7: iteration (i=3) reads work[3], which was never written"
    ]


def test_a_field_never_written_and_a_scatter_into_one():
    source = """
        struct Particle:
            x: f32
            v: f32[3]

        kernel k(update: bool) -> f32:
            p = empty(2, Particle)
            p[1].x = 1
            if update:
                p[1].v[2] += 1
            return p[1].x
    """
    assert sanitized(source, False) == [1]
    [message] = report(source, True)
    assert message.startswith("t.gk:9: ")
    assert message.endswith("p[1].v[2], which was never written")


def test_each_iteration_and_each_round_gets_unwritten_memory():
    source = """
        kernel k(y: mut f32[n]):
            for i in parallel(n):
                for t in range(2):
                    own = empty(2, f32)
                    if t == 0 or i != 2:
                        own[1] = 1
                    y[i] = own[1]
    """
    assert report(source, ones(4)) == [
        "t.gk:7: iteration (i=2) reads own[1], which was never written"
    ]


# The first NaN

RATIO = """
    def ratio(a: f32, b: f32) -> f32:
        return a / b

    kernel k(x: f32[n], y: mut f32[n]):
        for i in parallel(n):
            y[i] = ratio(x[i], x[i])
            y[i] = sqrt(y[i] - x[i])
"""


def test_only_the_first_nan_is_reported():
    with pytest.warns(RuntimeWarning) as caught:
        sanitized(RATIO, np.float32([1, 0, 2]), ones(3))
    [message] = [str(warning.message) for warning in caught]
    assert message.startswith("t.gk:2: the first NaN is made here, by div(0.0, 0.0)")
    assert message.endswith("called from t.gk:6")


def test_a_nan_that_was_passed_in_is_not_reported():
    y = ones(2)
    sanitized(RATIO, np.float32([1, np.nan]), y)
    assert np.isnan(y).tolist() == [False, True]


@pytest.mark.parametrize("update", ["total += x[i]", "y[0] += x[i]", "t = atomic_add(y[0], x[i])"])
def test_a_nan_made_by_adding_up(update):
    source = f"""
        kernel k(x: f32[n], y: mut f32[1]) -> f32:
            total = f32(0)
            for i in parallel(n):
                {update}
            return total
    """
    with pytest.warns(RuntimeWarning, match=r"t\.gk:[34]: the first NaN is made here, by add"):
        sanitized(source, np.float32([np.inf, -np.inf]), ones(1))


def test_a_heat_step_is_clean_and_quick():
    source = """
        kernel k(u: real[n, m], v: mut real[n, m], c: real) -> real:
            change = 0.0
            for i, j in parallel(range(1, n - 1), range(1, m - 1)):
                d = c * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4 * u[i, j])
                v[i, j] = u[i, j] + d
                change = max(change, abs(d))
            return change
    """
    u = np.zeros((256, 256), np.float32)
    u[9, 9] = 1
    start = time.process_time()
    assert sanitized(source, u, u.copy(), np.float32(0.125)) == [0.5]
    assert time.process_time() - start < 2
