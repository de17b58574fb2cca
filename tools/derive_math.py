"""Derives the constants and polynomials of `std.math`: `python tools/derive_math.py`.

It rewrites stdlib/_math_tables.gk. All arithmetic is mpmath's, so every host derives the same.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import mpmath

TABLES = Path(__file__).resolve().parent.parent / "stdlib" / "_math_tables.gk"

mp = mpmath.mp.clone()
mp.prec = 200

Real = Any
Function = Callable[[Real], Real]

PRECISIONS = {"f32": 24, "f64": 53}
SAMPLES = 16  # a fit's error is measured at this many points for each coefficient


@dataclass(frozen=True)
class Fit:
    """A polynomial to fit to `function`, from `low` to `high`.

    Multiplying the polynomial's error by `weight` gives the relative error of the function of
    `std.math` that uses it. `high` and `terms` are pairs: one value for f32, and one for f64.
    """

    name: str
    doc: str
    function: Function
    weight: Function
    low: str
    high: tuple[str, str]
    terms: tuple[int, int]


def of_square(function: Function) -> Function:
    return lambda z: function(mp.sqrt(z))


def odd(name: str, function: Function, high: str, terms: tuple[int, int]) -> Fit:
    """The fit of p in `function(x) = x + x^3 p(x^2)`."""
    return Fit(
        f"_{name}_tail",
        f"({name}(r) - r) / r^3, of x = r^2",
        of_square(lambda r: (function(r) - r) / r**3),
        of_square(lambda r: r**3 / function(r)),
        "0",
        (high, high),
        terms,
    )


def even(name: str, function: Function, high: str, terms: tuple[int, int]) -> Fit:
    """The fit of p in `function(x) = 1 + x^2 p(x^2)`."""
    return Fit(
        f"_{name}_tail",
        f"({name}(r) - 1) / r^2, of x = r^2",
        of_square(lambda r: (function(r) - 1) / r**2),
        of_square(lambda r: r**2 / function(r)),
        "0",
        (high, high),
        terms,
    )


def scaled_erfc(q: Real) -> Real:
    a = 3 * (1 + q) / (1 - q)
    return (1 + 2 * a) * mp.exp(a * a) * mp.erfc(a) - 1


FITS = [
    Fit(
        "_exp_tail",
        "(exp(x) - 1 - x) / x^2",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / abs(mp.expm1(x)),
        "-0.3467",
        ("0.3467", "0.3467"),
        (6, 11),
    ),
    Fit(
        "_exp2_tail",
        "(2^x - 1) / x",
        lambda x: (2**x - 1) / x,
        lambda x: 2**-x,
        "-0.5",
        ("0.5", "0.5"),
        (6, 12),
    ),
    Fit(
        "_log_tail",
        "(log(1 + x) - x) / x^2",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: abs(x**2 / mp.log1p(x)),
        "-0.25",
        ("0.5", "0.5"),
        (9, 21),
    ),
    Fit(
        "_atanh_tail",
        "2 (atanh(s) - s - s^3 / 3) / s^5, of x = s^2",
        of_square(lambda s: 2 * (mp.atanh(s) - s - s**3 / 3) / s**5),
        lambda z: z**2 / 2,
        "0",
        ("0.0401", "0.0401"),
        (3, 8),
    ),
    odd("sinh", mp.sinh, "0.1203", (3, 5)),
    even("cosh", mp.cosh, "0.1203", (3, 6)),
    odd("tanh", mp.tanh, "0.5625", (6, 13)),
    odd("sin", mp.sin, "0.64", (4, 7)),
    even("cos", mp.cos, "0.64", (4, 7)),
    odd("tan", mp.tan, "0.64", (7, 15)),
    odd("asin", mp.asin, "0.25", (6, 13)),
    odd("atan", mp.atan, "0.3026", (6, 13)),
    Fit(
        "_erf_tail",
        "erf(r) / r - 1, of x = r^2",
        of_square(lambda r: mp.erf(r) / r - 1),
        of_square(lambda r: r / mp.erf(r)),
        "0",
        ("1", "1"),
        (7, 13),
    ),
    Fit(
        "_log_erfc",
        "log(erfc(1 + x))",
        lambda x: mp.log(mp.erfc(1 + x)),
        lambda x: mp.erfc(1 + x),
        "0",
        ("3", "5"),
        (7, 17),
    ),
    Fit(
        "_erfc_tail",
        "(1 + 2a) exp(a^2) erfc(a) - 1, of x = (a - 3) / (a + 3)",
        scaled_erfc,
        lambda q: 1 / (1 + scaled_erfc(q)),
        "-0.715",
        ("0.572", "0.807"),
        (10, 22),
    ),
]

# Each row is a name, its meaning, its value, and how many floats to split the value into.
CONSTANTS = [
    ("_ln2", "log(2)", +mp.ln2, 2),
    ("_log2_e", "1 / log(2)", 1 / mp.ln2, 2),
    ("_log10_e", "1 / log(10)", 1 / mp.ln10, 2),
    ("_log10_2", "log(2) / log(10)", mp.ln2 / mp.ln10, 2),
    ("_two_thirds", "2 / 3", mp.mpf(2) / 3, 2),
    ("_half_pi", "pi / 2", mp.pi / 2, 3),
]


def rounded(value: Real, type: str) -> Real:
    with mp.workprec(PRECISIONS[type]):
        return +value


def literal(value: Real, type: str) -> str:
    """Nine digits tell every f32 from the others, and 17 every f64."""
    return f"{float(value):.{8 if type == 'f32' else 16}e}"


def minimax(fit: Fit, type: str) -> tuple[list[Real], Real]:
    """Remez's exchange on a grid. Gives the rounded coefficients, lowest first, and their error."""
    low, high = mp.mpf(fit.low), mp.mpf(fit.high[type == "f64"])
    terms = fit.terms[type == "f64"]
    count = SAMPLES * (terms + 1)
    xs = [low + (high - low) * mp.sinpi(mp.mpf(2 * k + 1) / (4 * count)) ** 2 for k in range(count)]
    grid = [(x, fit.function(x), fit.weight(x)) for x in xs]

    def errors(coefficients: list[Real]) -> list[Real]:
        return [w * (mp.fsum(c * x**k for k, c in enumerate(coefficients)) - y) for x, y, w in grid]

    chosen, earlier = list(range(SAMPLES // 2, count, SAMPLES)), []
    while chosen not in earlier:
        earlier.append(chosen)
        points = [grid[k] for k in chosen]
        rows = [
            [*(x**n for n in range(terms)), (-1) ** k / w] for k, (x, _, w) in enumerate(points)
        ]
        *coefficients, _ = mp.lu_solve(rows, [y for _, y, _ in points])
        chosen = peaks(errors(coefficients), terms + 1)
    coefficients = [rounded(c, type) for c in coefficients]
    return coefficients, max(map(abs, errors(coefficients)))


def peaks(errors: list[Real], count: int) -> list[int]:
    """Where the error is largest, with alternating signs."""
    runs = groupby(range(len(errors)), key=lambda k: errors[k] > 0)
    found = [max(run, key=lambda k: abs(errors[k])) for _, run in runs]
    while len(found) > count:
        found.pop(0 if abs(errors[found[0]]) < abs(errors[found[-1]]) else -1)
    return found


def polynomial(fit: Fit) -> list[str]:
    lines = [f"def {fit.name}[T](x: T) -> T:", f'    """{fit.doc}."""']
    for type, head, high in zip(PRECISIONS, ("if T == f32:", "else:"), fit.high, strict=True):
        coefficients, error = minimax(fit, type)
        first, second, *rest = (literal(c, type) for c in reversed(coefficients))
        bits = mp.nstr(mp.log(error, 2), 3)
        lines.append(f"    {head}  # from {fit.low} to {high}, it errs by 2^{bits} of the result")
        lines.append(f"        p = fma(x, {first}, {second})")
        lines += (f"        p = fma(x, p, {c})" for c in rest)
    return [*lines, "    return p"]


def constant(name: str, doc: str, value: Real, count: int) -> list[str]:
    lines = [f"def {name}(T: const):", f'    """Floats of falling size that add up to {doc}."""']
    for type, head in zip(PRECISIONS, ("if T == f32:", "else:"), strict=True):
        parts: list[Real] = []
        for _ in range(count):
            parts.append(rounded(value - sum(parts), type))
        lines += [f"    {head}", f"        return {', '.join(literal(p, type) for p in parts)}"]
    return lines


def two_over_pi() -> list[str]:
    words = 32  # more than f64 needs, so that a mask keeps a subscript inside
    with mp.workprec(64 * words + 64):
        bits = int(mp.ldexp(2 / mp.pi, 64 * (words - 1)))
    items = [f"0x{bits >> 64 * k & 2**64 - 1:016X}," for k in reversed(range(words))]
    rows = (f"    {' '.join(items[k : k + 4])}" for k in range(0, words, 4))
    head = "def _two_over_pi(k: int) -> u64:"
    doc = '    """64 bits of 2 / pi. Word 0 lies before the point."""'
    lookup = [head, doc, f"    return _TWO_OVER_PI[k & {words - 1}]", ""]
    return [*lookup, f"const _TWO_OVER_PI: u64[{words}] = [", *rows, "]"]


def source() -> str:
    head = ['"""For `std.math`. `T` is f32 or f64. tools/derive_math.py writes this file."""']
    parts = [head, *(constant(*row) for row in CONSTANTS), *map(polynomial, FITS), two_over_pi()]
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


if __name__ == "__main__":
    TABLES.write_text(source(), encoding="ascii", newline="\n")
