"""Measures the largest errors of `std.math`, in units of the last place."""

from __future__ import annotations

import argparse
import math
from typing import Any

import gk
import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.prec = 100

OF_TWO = ("pow", "atan2", "hypot")
NAMES = (
    *("exp", "exp2", "expm1", "log", "log1p", "log2", "log10"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", *OF_TWO),
)
_IN_MPMATH = {"pow": mp.power, "exp2": lambda x: 2**x, "log2": lambda x: mp.log(x, 2)}
# The f32 and the f64 that lie closest to a multiple of pi / 2.
_HARDEST_ANGLES = [16367173 * 2.0**72, 6381956970095103 * 2.0**797]

_EVERY_F32 = """
from std.math import NAME as own

kernel worst() -> f64:
    most = f64(0)
    for high, low in parallel(2**16, 2**16):
        x = bitcast(u32(high << 16 | low), f32)
        found = clip(f64(own(x)), -2.0**128, 2.0**128)
        exact = clip(NAME(f64(x)), -2.0**128, 2.0**128)
        power = bitcast(bitcast(exact, u64) & 0x7FF << 52, f64)
        unit = clip(power, 2.0**-126, 2.0**127) * 2.0**-23
        if not (isnan(found) and isnan(exact)):
            most = max(most, abs(found - exact) / unit if signbit(found) == signbit(exact) else inf)
    return most
"""


def kernel_of(name: str, **options: Any) -> Any:
    """The built-in function, as a kernel of two arrays. Most ignore the second."""
    call = f"{name}(x, y)" if name in OF_TWO else f"{name}(x)"
    source = f"kernel f[T](x: T[n], y: T[n]) -> T[n]:\n    return {call}\n"
    return gk.compile(source, math="reproducible", **options).f


def edges(dtype: Any) -> np.ndarray:
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 0.5, 1, 2, 3, info.max, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


@np.errstate(all="ignore")
def inputs(name: str, dtype: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of edge cases, and `count` more from all over the range and where it is hard."""
    rng, info, n = np.random.default_rng(0), np.finfo(dtype), count // 6

    def spread(low: float, high: float) -> np.ndarray:
        return rng.choice([-1, 1], n) * 2 ** rng.uniform(low, high, n)

    def draw() -> np.ndarray:
        own = spread(info.minexp - info.nmant, info.minexp + 4)
        if name in ("sin", "cos", "tan"):
            own = np.append(np.rint(spread(0, 40)[2:]) * (np.pi / 2), _HARDEST_ANGLES)
        elif name in ("exp", "exp2", "expm1", "sinh", "cosh", "erfc"):
            ends = rng.choice([info.maxexp, info.minexp, info.minexp - info.nmant], n)
            own = (ends + rng.uniform(-3, 3, n)) * (1 if name == "exp2" else math.log(2))
            own = np.sqrt(abs(own)) if name == "erfc" else own
        near_one = rng.choice([-1, 1], n) + spread(-info.nmant, 0)
        parts = [rng.uniform(-1, 1, n), rng.uniform(-6, 6, n), spread(-30, 20), near_one, own]
        anything = np.frombuffer(rng.bytes(n * info.dtype.itemsize), dtype)
        values = np.concatenate([anything, *(part.astype(dtype) for part in parts)])
        return abs(values) if name in ("log", "log2", "log10", "acosh") else values

    x, y = draw(), draw()
    if name == "pow":  # powers that neither overflow nor vanish, and whole ones for negative bases
        fitting = rng.uniform(-1.1, 1, len(x)) * info.maxexp / np.log2(abs(x))
        y = np.where(rng.random(len(x)) < 0.8, fitting, y).astype(dtype)
        y = np.where(x < 0, np.rint(y), y)
    first, second = np.meshgrid(edges(dtype), edges(dtype))
    return np.append(x, first), np.append(y, second)


@np.errstate(all="ignore")
def errors(name: str, x: np.ndarray, y: np.ndarray, found: np.ndarray) -> np.ndarray:
    """Each result's error against mpmath, in units of the last place.

    A zero, an infinity or a NaN must be exactly what C gives. If it is not, its error is infinite.
    """
    info = np.finfo(found.dtype)
    args = [a.astype(np.float64) for a in (x, y)[: 1 + (name in OF_TWO)]]
    in_c = np.vectorize(getattr(math, name)) if name.startswith("erf") else getattr(np, name)
    rough = in_c(*args)
    rounded = rough.astype(found.dtype)
    same = (found == rounded) & (np.signbit(found) == np.signbit(rounded))
    result = np.where(same | np.isnan(found) & np.isnan(rough), 0, np.inf)
    ordinary = np.isfinite([*args, rounded, found]).all(axis=0) & (np.array(args) != 0).all(axis=0)
    ordinary &= np.signbit(found) == np.signbit(rough)
    function = _IN_MPMATH.get(name) or getattr(mp, name)
    for k in np.flatnonzero(ordinary):
        saturated = rough[k] == 0 or (name.startswith("erf") and abs(args[0][k]) > 30)
        exact = mp.mpf(rough[k]) if saturated else function(*(mp.mpf(a[k]) for a in args))
        exponent = max(mp.frexp(exact)[1] - 1, info.minexp) if exact else info.minexp
        result[k] = mp.ldexp(abs(float(found[k]) - exact), info.nmant - exponent)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FUNCTION", default=NAMES)
    parser.add_argument("--device")
    parser.add_argument("--count", type=int, default=100_000, help="inputs for mpmath to judge")
    parser.add_argument(
        "--every-f32",
        action="store_true",
        help="judge all 2^32 inputs by the device's own f64 functions instead; it wants a GPU",
    )
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"std.math has no {', '.join(sorted(unknown))}")
    for name in args.names:
        if not args.every_f32:
            kernel = kernel_of(name, device=args.device)
            pairs = (inputs(name, dtype, args.count) for dtype in (np.float32, np.float64))
            worst = (errors(name, x, y, kernel(x, y)).max() for x, y in pairs)
            print("{:6} f32 {:.2f}  f64 {:.2f}".format(name, *worst), flush=True)
        elif name not in OF_TWO:
            module = gk.compile(_EVERY_F32.replace("NAME", name), device=args.device)
            print(f"{name:6} f32 {module.worst():.2f}", flush=True)


if __name__ == "__main__":
    main()
