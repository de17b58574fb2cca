"""The scalar operations, constant folding and polynomials, against models in plain Python."""

import itertools
import math
import operator
import random
from fractions import Fraction

import numpy as np
import pytest
from gk.dsl import ir
from gk.dsl.interpreter import interpret
from gk.dsl.ir import build, ops, walk
from gk.dsl.ir.poly import Poly
from gk.dsl.span import Source, Span
from gk.dsl.types import BOOL, C64, F16, F32, F64, I8, I32, I64, SCALARS, U8, U32, Fixed, Struct

INTEGERS = [t for t in SCALARS.values() if t.is_integer]
FLOATS = [F16, F32, F64]
REALS = [BOOL, *INTEGERS, *FLOATS]
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
nan, inf = math.nan, math.inf


def wrap(value, type):
    value %= 1 << type.bits
    return value - (1 << type.bits) if value > type.limits[1] else value


def nearest(exact, type):
    """A rational number rounded once, to nearest and ties to even."""
    if not exact:
        return 0.0
    info, size = np.finfo(type.dtype), abs(Fraction(exact))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    rounded = round(size / unit) * unit
    return (inf if rounded > float(info.max) else float(rounded)) * (1 if exact > 0 else -1)


def samples(type):
    if type is BOOL:
        return [False, True]
    if type.is_integer:
        low, high = type.limits
        small = [-7, -6, -2, -1, 0, 1, 2, 5, 7, type.bits - 1, type.bits, type.bits + 1]
        # The last would round twice on its way to f32 through f64.
        large = [low, low + 1, high - 1, high, high // 3, 65520, 2**62 + 2**38 + 1]
        return sorted({v for v in small + large if low <= v <= high})
    info = np.finfo(type.dtype)
    sizes = [0.1, 0.5, 1, 1 + float(info.eps), 1.5, 2.5, 3, 255.9, 2**31, 2**63, 2**64]
    sizes += [float(v) for v in (info.smallest_subnormal, info.tiny, info.max)]
    sizes += [1 + 2**-11 + 2**-40]  # would round twice on its way to f16 through f32
    finite = sorted({0.0, inf, *(nearest(size, type) for size in sizes)})
    return [nan, *finite, *(-v for v in finite)]


def agree(name, type, result, model, cases):
    """The operation at run time, and folded, gives the model's value. `repr` tells -0.0 and NaN."""
    cases = list(cases)
    columns = [np.array(column, type.dtype) for column in zip(*cases, strict=True)]
    with np.errstate(all="ignore"):
        found = ops.apply(name, result, columns)
    assert found.dtype == result.dtype
    for case, value in zip(cases, found.tolist(), strict=True):
        constants = [ir.Const(type, v) for v in case]
        folded = build.cast(*constants, result) if name == "cast" else build.op(name, *constants)
        assert folded.type is result
        assert repr(value) == repr(folded.value) == repr(model(*case)), (name, type, case)


def everything(name, type):
    return itertools.product(samples(type), repeat=ops.OPERATIONS[name].arity)


@pytest.mark.parametrize("type", INTEGERS, ids=str)
def test_integers(type):
    bits = type.bits
    models = {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
        "and": operator.and_,
        "or": operator.or_,
        "not": operator.invert,
        "min": min,
        "max": max,
        "floordiv": lambda a, b: a // b if b else 0,
        "mod": lambda a, b: a % b if b else 0,
        "shl": lambda a, b: a << b if 0 <= b < bits else 0,
        "shr": lambda a, b: a >> (b if 0 <= b < bits else bits),
        "popcount": lambda a: (a % 2**bits).bit_count(),
        "clz": lambda a: bits - (a % 2**bits).bit_length(),
    }
    for name, model in models.items():
        agree(name, type, type, lambda *a, f=model: wrap(f(*a), type), everything(name, type))


@pytest.mark.parametrize("type", REALS, ids=str)
def test_comparisons(type):
    for name, model in COMPARISONS.items():
        agree(name, type, BOOL, model, everything(name, type))


def test_bools():
    models = {"and": min, "or": max, "min": min, "max": max, "xor": operator.ne}
    for name, model in {**models, "not": operator.not_}.items():
        agree(name, BOOL, BOOL, model, everything(name, BOOL))


def sign(a):
    return math.copysign(1, a)


def divide(a, b):
    return a / b if b else nan if a == 0 or a != a else inf * sign(a) * sign(b)


@pytest.mark.parametrize("type", FLOATS, ids=str)
def test_floats(type):
    def rounded(value):
        # f64 is wide enough that rounding its result again is harmless for + - * / and sqrt.
        return math.copysign(nearest(value, type), value) if math.isfinite(value) else value

    def whole(function):
        return lambda a: math.copysign(function(a), a) if math.isfinite(a) else a

    def extreme(pick, skip):
        def model(*pair):
            numbers = [v for v in pair if v == v]
            enough = len(numbers) >= (1 if skip else 2)
            return pick(numbers, key=lambda v: (v, sign(v))) if enough else nan

        return model

    models = {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
        **{name: whole(getattr(math, name)) for name in ("floor", "ceil", "trunc")},
        "round": whole(round),
        "div": divide,
        "sqrt": lambda a: math.sqrt(a) if a >= 0 else nan,
        "min": extreme(min, False),
        "max": extreme(max, False),
        "fmin": extreme(min, True),
        "fmax": extreme(max, True),
        "copysign": math.copysign,
        "fmod": lambda a, b: math.fmod(a, b) if b and not math.isinf(a) else nan,
    }
    for name, model in models.items():
        agree(name, type, type, lambda *a, f=model: rounded(f(*a)), everything(name, type))
    for name in ("isnan", "isinf", "isfinite"):
        agree(name, type, BOOL, getattr(math, name), everything(name, type))
    agree("signbit", type, BOOL, lambda a: sign(a) < 0, everything("signbit", type))


@pytest.mark.parametrize("type", [F32, F64], ids=str)
def test_fma_rounds_once(type):
    def model(a, b, c):
        if not (math.isfinite(a) and math.isfinite(b) and a and b):
            return a * b + c
        return nearest(Fraction(a) * Fraction(b) + Fraction(c), type) if math.isfinite(c) else c

    rng, values = random.Random(1), samples(type)
    cases = [rng.choices(values, k=3) for _ in range(2000)]
    # A product that lies exactly between two floats, and the least that can tip it.
    tie = (
        1 + 2 ** -(np.finfo(type.dtype).nmant // 2 + 1),
        1 + 2 ** -((np.finfo(type.dtype).nmant + 1) // 2),
    )
    cases += [(*tie, c) for c in values]
    agree("fma", type, type, model, cases)


@pytest.mark.parametrize("source", REALS, ids=str)
def test_casts(source):
    def model(value, to):
        if to is BOOL:
            return bool(value)
        if to.kind == "float":
            return math.copysign(nearest(value, to), value) if math.isfinite(value) else value
        if source.kind != "float":
            return wrap(int(value), to)
        low, high = to.limits
        return 0 if value != value else int(max(low, min(value, high)))

    for to in REALS:
        agree("cast", source, to, lambda v, to=to: model(v, to), zip(samples(source)))


@pytest.mark.parametrize("type", FLOATS, ids=str)
def test_a_float_constant_is_rounded_once(type):
    for value in (
        0.1,
        1 + 2**-11 + 2**-40,
        2**62 + 2**38 + 1,
        -(2**70 + 2**46 + 1),
        10**400,
        1e300,
    ):
        assert build.const(type, value).value == nearest(value, type)


@pytest.mark.parametrize("name", [name for name, row in ops.OPERATIONS.items() if row.vendor])
def test_vendor_functions_are_close_and_never_folded(name):
    args = [1.25 if name == "acosh" else 0.75, 2.5][: ops.OPERATIONS[name].arity]
    for type in FLOATS:
        [found] = ops.apply(name, type, [np.array([a], type.dtype) for a in args])
        if name == "rsqrt":  # which the interpreter rounds twice, as a CPU does
            right = nearest(1 / nearest(math.sqrt(*args), F64 if type is F64 else F32), type)
        else:
            right = nearest(getattr(math, name)(*args), type)
        assert found == pytest.approx(right, rel=1e-15 if type is F64 else 0, abs=0)
        assert isinstance(build.op(name, *(ir.Const(type, a) for a in args)), ir.Op)


def test_the_remaining_operations():
    with np.errstate(divide="ignore"):
        assert ops.apply("rsqrt", F32, [np.array([4, 0, inf], "f4")]).tolist() == [0.5, inf, 0]
    agree("nextafter", F64, F64, math.nextafter, everything("nextafter", F64))
    agree("spread", I64, I64, lambda i, n: 0 if n == 1 else i, [(5, 1), (5, 9)])
    agree("unravel", I64, I64, lambda k, *_: k // 4 % 3, [(k, 4, 3) for k in range(24)])
    assert ops.apply("bitcast", U32, [np.array([1, -0.0], "f4")]).tolist() == [0x3F800000, 1 << 31]


@pytest.mark.parametrize("type", REALS, ids=str)
def test_identities_change_nothing(type):
    for name in ("add", "mul", "min", "max", "and", "or", "xor"):
        if type.kind in ops.OPERATIONS[name].kinds:
            neutral = build.identity(name, type).value
            agree(name, type, type, lambda a, _: a, [(v, neutral) for v in samples(type)])


# Simplifying


def evaluate(expr, values):
    kernel = ir.Kernel("k", tuple(values), (), (expr,))
    args = [np.array(value, var.type.dtype) for var, value in values.items()]
    return interpret(kernel, args, {}, ())[0].item()


@pytest.mark.parametrize("type", [BOOL, I8, U8, I64, F32], ids=str)
def test_shortcuts_keep_the_value(type):
    x = ir.Var(type, "x")
    operands = [x, *(build.const(type, value) for value in (0, 1, -1))]
    for name, row in ops.OPERATIONS.items():
        for args in itertools.product(operands, repeat=2) if row.arity == 2 else ():
            if type.kind not in row.kinds:
                continue
            plain, short = ir.Op(BOOL if row.test else type, name, args), build.op(name, *args)
            if short != plain and not (name == "spread" and args[1] is x):
                assert short.type is plain.type
                for value in samples(type):
                    assert repr(evaluate(short, {x: value})) == repr(evaluate(plain, {x: value}))


def test_shortcuts_keep_what_can_fail():
    i, span = ir.Var(I64, "i"), Span(Source("t.gk", "x"), 1, 1, 1, 2)
    guard = ir.InBounds(BOOL, (i,), (build.index(2),), ir.Failure("bounds", ("", "", ""), span))
    item = ir.Member(I64, ir.Const(Fixed(I64, 2), (3, 4)), (i,), guard)
    pair = build.make(Fixed(I64, 2), [i, item])
    for expr in (build.op("mul", item, 0), build.op("eq", item, item), build.member(pair, 0)):
        assert walk.holds(expr, ir.InBounds)


def test_members_of_known_values_fold():
    point = Struct("Point", (("z", C64), ("w", Fixed(I32, 2))))
    value = ir.Const(point, ((1.0, 2.0), (3, 4)))
    assert build.member(build.member(value, "z"), "imag") == ir.Const(F32, 2.0)
    p, k = ir.Var(point, "p"), ir.Var(I64, "k")
    item = build.member(build.member(p, "w"), k)
    known = walk.substitute(item, {p: value, k: build.index(1)})
    assert walk.rewrite(known, build.refold) == ir.Const(I32, 4)
    assert build.filled(point, 1) == ir.Const(point, ((1.0, 1.0), (1, 1)))


@pytest.mark.parametrize("first", [I8, I32, I64, F32], ids=str)
def test_a_cast_of_an_exact_cast_keeps_the_value(first):
    x = ir.Var(first, "x")
    for middle, last in itertools.product([I8, I64, F32], [U8, U32, I64, F32]):
        for value in (-3, 100):
            inner = build.cast(x, middle, exact=True)
            plain = ir.Op(last, "cast", (inner,))
            assert evaluate(build.cast(inner, last), {x: value}) == evaluate(plain, {x: value})


# Polynomials

X, Y, Z = (ir.Var(I64, name) for name in "xyz")


def random_expr(rng, depth):
    if not depth:
        return rng.choice([X, Y, Z, build.index(rng.choice([-3, 0, 1, 2, 2**62]))])
    name = rng.choice(["add", "sub", "mul", "neg", "mod"])
    args = [random_expr(rng, rng.randrange(depth)) for _ in range(ops.OPERATIONS[name].arity)]
    return ir.Op(I64, name, tuple(args))


def test_a_polynomial_has_the_value_of_its_expression():
    rng = random.Random(1)
    for _ in range(400):
        expr = random_expr(rng, 6)
        values = {var: rng.choice([-5, 0, 7, 2**61 + 3]) for var in (X, Y, Z)}
        poly = Poly.of(expr)
        assert evaluate(poly.expr(), values) == evaluate(expr, values)
        if line := poly.split(X):
            assert line[0] * Poly.atom(X) + line[1] == poly
            assert X not in line[0].atoms + line[1].atoms


def test_polynomials_compare_by_value():
    x, y = Poly.atom(X), Poly.atom(Y)
    assert (x + y) * (x - y) == x * x - y * y
    assert hash(x + y) == hash(y + x)
    assert (x + 3 - x).constant == 3
    assert (x + 3).constant is None
    assert (x * x).split(X) is None
    assert Poly.of(build.op("mul", Z, 2), {Z: x + 1}) == x * 2 + 2
    assert hash(Poly.number(3)) == hash(3)


def test_only_arithmetic_that_cannot_differ_is_expanded():
    narrow, wide = build.op("add", ir.Var(I32, "k"), 1), build.op("add", X, 1)
    assert Poly.of(narrow).atoms == [narrow]
    assert Poly.of(wide, wrapping=False).atoms == [wide]
    assert Poly.of(build.op("add", X, 1, exact=True), wrapping=False) == Poly.atom(X) + 1
