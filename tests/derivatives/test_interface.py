"""What `gk.grad` and its kin take and give, their rules at kinks, and what they refuse."""

import pickle

import gk
import numpy as np
import pytest
from gk.cli import main

SOURCE = """
struct Spring:
    stiffness: f64
    rest: f64[2]
    kind: i32

uniform scale: f64 = 1

kernel energy(x: f64[n], spring: Spring, shift: f64 = 0, power: const = 2) -> f64:
    return scale * spring.stiffness * sum((x + shift - spring.rest[spring.kind]) ** power)

kernel step(x: f64[n], y: mut f64[n], k: int) -> (f64, int):
    y[:] = y * x
    return sum(y), k + 1

kernel picks(x: f64[n], index: int[m]) -> f64:
    return sum(x[index])
"""
X = np.array([1.0, 2.0, 4.0])


@pytest.fixture(scope="module")
def m():
    return gk.compile(SOURCE, device="reference")


def _gradient(body, x, declarations=""):
    lines = "".join(f"    {line}\n" for line in body.split("\n"))
    source = f"{declarations}\nkernel f(x: f64[n]) -> f64:\n{lines}"
    return gk.grad(gk.compile(source, device="reference").f, "x")(np.array(x, float)).tolist()


def test_a_gradient_has_its_arguments_type(m):
    value, (by_x, by_spring, by_shift) = gk.value_and_grad(m.energy, ("x", "spring", "shift"))(
        X, spring=m.Spring(3, [9, 1], 1)
    )
    assert (value, by_x.tolist(), by_shift) == (30, [0, 6, 18], 24)
    assert isinstance(by_spring, m.Spring)
    assert (by_spring.stiffness, by_spring.rest.tolist(), by_spring.kind) == (10, [0, -24], 0)


def test_device_arguments_give_device_results(real_device):
    m = gk.compile(SOURCE)
    gradient = gk.grad(m.energy, "x")
    x, shift = (gk.asarray(each, device=real_device) for each in (X, np.array(1.0)))
    for _ in range(2):  # the second call is found in the table
        found = gradient(x, m.Spring(1, [0, 0], 0), shift, power=3)
        assert isinstance(found, gk.Array) and np.asarray(found).tolist() == [12, 27, 75]
    assert gradient.explain(x, m.Spring(1, [0, 0], 0), shift, power=3).launches >= 1


def test_outputs_are_results_and_then_mut_arguments(m):
    y = np.ones(3)
    y.flags.writeable = False
    outputs, tangents = gk.jvp(m.step, X, y, 5, tangents={"y": np.array([1.0, 0, 1])})
    assert (*outputs[:2], outputs[2].tolist()) == (7, 6, [1, 2, 4])
    assert (*tangents[:2], tangents[2].tolist()) == (5, 0, [1, 0, 4])
    _, pull = gk.vjp(m.step, X, y, k=5, wrt="y")
    assert pull(2, None, None).tolist() == [2, 4, 8]
    assert pull(1, None, np.array([1.0, 0, 0])).tolist() == [2, 2, 4]
    assert pull(None, None, None).tolist() == [0, 0, 0]


def test_pull_does_not_see_later_changes(m):
    x, spring = X.copy(), m.Spring(1, [0, 0], 0)
    _, pull = gk.vjp(m.energy, x, spring, wrt="x")
    x[:], spring.stiffness = 0, 0
    assert pull(1).tolist() == [2, 4, 8]
    m.scale = 2
    with pytest.raises(ValueError, match="a uniform has changed"):
        pull(1)
    m.scale = 1


def test_a_hessian_times_a_vector_also_where_the_gradient_is_zero(m):
    gradient, spring = gk.grad(m.energy, "x"), m.Spring(1, [1, 0], 0)
    first, second = gk.jvp(gradient, X, spring, power=3, tangents={"x": np.ones(3)})
    assert (first.tolist(), second.tolist()) == ([0, 3, 27], [0, 6, 18])
    source = "kernel f(x: f64[n]) -> f64:\n    return sum((x * x - 1) ** 2)"
    gradient = gk.grad(gk.compile(source, device="reference").f, "x")
    assert gk.jvp(gradient, X, tangents={"x": np.ones(3)})[1].tolist() == [8, 44, 188]


def test_a_gradient_can_be_pickled_and_dumped(m):
    gradient, args = gk.grad(m.picks, "x"), (X, np.array([2, 2, 0]))
    assert pickle.loads(pickle.dumps(gradient))(*args).tolist() == [1, 0, 2]
    assert "atomicAdd" in gradient.dump(*args, target="cuda")


def test_a_gradient_reports_the_kernels_failures(m):
    with pytest.raises(gk.BoundsError):
        gk.grad(m.picks, "x")(X, np.array([3]))
    with pytest.raises(gk.BoundsError):
        _gradient("return x[0] + stop_gradient(x[n])", [1])
    with pytest.raises(gk.KernelAssertionError):
        _gradient("assert x[0] > 1\nreturn x[0]", [1])


def test_the_sanitizer_watches_the_users_code():
    source = """
kernel f(x: f64[n], k: int) -> f64:
    y = empty(n + 1, f64)
    y[:n] = x
    for t in range(3):
        y[:n] = y[:n] * y[k]
    return y[0]
"""
    gradient = gk.grad(gk.compile(source, sanitize=True).f, "x")
    assert gradient(np.ones(2), 1).tolist() == [1, 7]
    with pytest.raises(gk.SanitizerError):
        gradient(np.ones(2), 2)


@pytest.mark.parametrize(
    ("body", "x", "wanted"),
    [
        ("return max(x[0], x[1]) + 4 * min(x[0], x[1])", [1, 1], [2.5, 2.5]),
        ("return max(x)", [3, 1, 3, 3, 3], [0.25, 0, 0.25, 0.25, 0.25]),
        ("return fmax(x[0], x[1])", [np.nan, 1], [0, 1]),
        ("return sum(abs(x))", [-2, 0, 2], [-1, 0, 1]),
        ("return prod(x)", [2, 0, 3], [0, 6, 0]),
        ("y = log(x)\nreturn y[1]", [0, 2], [0, 0.5]),
        ("return x[1] if x[0] <= 0 else sqrt(x[0])", [0, 2], [0, 1]),
        ("return x[0] * int(x[0]) + x[1] * stop_gradient(x[1])", [2.5, 3], [2, 3]),
        (
            "t = full(1, x[0])\nfor i in parallel(n):\n    t[0] = max(t[0], x[i])\nreturn 3 * t[0]",
            [1, 1],
            [2, 1],
        ),
    ],
)
def test_ties_kinks_and_values_that_are_not_chosen(body, x, wanted):
    assert _gradient(body, x) == wanted


RULE = """
def rounded(x: f64, k: int) -> f64:
    return round(x * k) / k

@derivative(rounded)
def straight_through(x: f64, k: int, dx: f64) -> f64:
    return dx
"""


def test_a_rule_of_the_users_own():
    assert _gradient("return sum(rounded(x, 2) ** 2)", [0.6, 1.1], RULE) == [1, 2]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("k: int, dx", "dx", "must take the 2 arguments of `rounded`"),
        ("dx: f64) -> f64:\n    return dx", "dx: f64) -> f32:\n    return dx", "gives f32"),
        ("@derivative(rounded)", "@derivative(absent)", "names another def"),
        (
            "    return round",
            '    if k < 1:\n        raise ValueError("k")\n    return round',
            "map values",
        ),
    ],
)
def test_a_bad_rule(old, new, message):
    with pytest.raises(gk.CompileError, match=message):
        _gradient("return rounded(x[0], n)", [1], RULE.replace(old, new))


@pytest.mark.parametrize(
    ("body", "line", "message"),
    [
        ("b = bitcast(x[0], i64) & -256\nreturn bitcast(b, f64)", 4, "bits of another"),
        (
            "t = ones(2, f64)\nfor i in parallel(n):\n    t[int(x[i])] *= x[i]\nreturn t[0]",
            5,
            "timing",
        ),
        (
            "y = copy(x)\nfor i in parallel(n):\n"
            "    while y[i] < 9:\n        y[i] *= y[i]\nreturn y[0]",
            5,
            "no bound",
        ),
    ],
)
def test_what_has_no_rule_is_refused_by_line(body, line, message):
    with pytest.raises(gk.CompileError, match=message) as caught:
        _gradient(body, [1.5])
    assert caught.value.line == line


def test_bits_that_no_derivative_passes_through_are_no_obstacle():
    body = "low = stop_gradient(bitcast(bitcast(x[0], i64) & -256, f64))\nreturn low * x[argmax(x)]"
    assert _gradient(body, [2, 3]) == [0, 2]


def test_bad_calls(m):
    ones, spring = np.ones(3), m.Spring(1, [0, 0], 0)
    pull = gk.vjp(m.step, X, ones, 1, wrt="x")[1]
    calls = [
        (TypeError, "takes a module's kernel", lambda: gk.grad(len, "x")),
        (ValueError, "cannot be differentiated by 'power'", lambda: gk.grad(m.energy, "power")),
        (ValueError, "each only once", lambda: gk.grad(m.energy, ("x", "x"))),
        (TypeError, "holds no floats", lambda: gk.grad(m.picks, "index")(X, np.array([0]))),
        (TypeError, "returns a tuple", lambda: gk.grad(m.step, "x")(X, ones, 1)),
        (TypeError, "whole number of bytes", lambda: gk.grad(m.picks, "x", memory_limit=1e9)),
        (ValueError, "overlaps 'x'", lambda: gk.vjp(m.step, ones, ones, 1, wrt="x")),
        (TypeError, "has 3 outputs", lambda: pull(1)),
        (ValueError, r"has shape \(2\), but must have \(3\)", lambda: pull(1, None, np.ones(2))),
        (ValueError, "must have 1 axes", lambda: pull(1, None, np.ones((3, 1)))),
        (
            ValueError,
            "the tangent of `x` has shape",
            lambda: gk.jvp(m.energy, X, spring, tangents={"x": X[1:]}),
        ),
        (
            TypeError,
            "tangent of x",
            lambda: gk.jvp(m.energy, X, spring, tangents={"x": np.arange(3)}),
        ),
    ]
    for kind, message, call in calls:
        with pytest.raises(kind, match=message):
            call()


INSIDE = """
const vec2 = real[2]

struct Well:
    depth: real
    centre: vec2

def energy(x: vec2, well: Well) -> real:
    d = x - well.centre
    return well.depth * (d @ d)

def by_well(well: Well, x: vec2) -> real:
    return energy(x, well)

def power[T](x: T, count: int) -> T:
    result = T(1)
    while count > 0:
        result *= x
        count -= 1
    return result

kernel forces(x: vec2[n], well: Well) -> (vec2[n], Well):
    force = empty((n, 2), real)
    for i in parallel(n):
        force[i] = -grad(energy)(x[i], well)
    return force, grad(by_well)(well, x[0])

kernel slopes(x: real[n], count: int) -> (real[n], real[n], f64):
    return grad(power)(x, count), grad(grad(power))(x, count), grad(power)(1.0 / n, 2)

kernel total_slope(x: real[n], count: int) -> real:
    return sum(grad(power)(x, count))
"""


@pytest.mark.slow
def test_grad_inside_the_language(device):
    m = gk.compile(INSIDE, device=device)
    force, by_well = m.forces(np.array([[1, 2], [0, 0]], np.float32), m.Well(3, [0, 1]))
    assert force.tolist() == [[-6, -6], [0, 6]]
    assert (by_well.depth, by_well.centre.tolist()) == (2, [-6, -6])
    x = np.array([1, -1, 0], np.float32)
    first, second, untyped = m.slopes(x, 100)
    assert (first.tolist(), second.tolist(), untyped) == ([100, -100, 0], [9900, 9900, 0], 2 / 3)
    assert gk.grad(m.total_slope, "x")(x, 100).tolist() == [9900, 9900, 0]


def test_grad_inside_the_language_uses_rules():
    assert _gradient("return x[0] * grad(rounded)(x[0], 2)", [0.6], RULE) == [1]


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("def g(x: f64[n]) -> f64:\n    return sum(x)", "maps values to a value"),
        ("def g(x: f64) -> int:\n    return 1", "needs one real float"),
        ("const g = 1", "takes a def"),
    ],
)
def test_what_grad_inside_the_language_refuses(declaration, message):
    with pytest.raises(gk.CompileError, match=message):
        _gradient("return sum(grad(g)(x))", [1], declaration)


def test_the_command_dumps_a_gradient(tmp_path, capsys):
    (path := tmp_path / "m.gk").write_text(SOURCE)
    assert main(["dump", str(path), "--grad", "y,x", "--target", "ir"]) == 0
    assert "return (d_y, d_x" in capsys.readouterr().out.replace("_2", "")
    assert main(["dump", str(path), "--grad", "absent"]) != 0
