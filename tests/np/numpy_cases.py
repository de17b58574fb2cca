"""The lines that are compared with NumPy. numpy_oracle.py says what their names stand for."""

import ast
from pathlib import Path

_UNARY = {
    "a": "abs absolute conj conjugate negative sign square isfinite isinf isnan logical_not "
    "sqrt exp expm1 log log1p log2 log10 sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh "
    "arccosh arctanh asin acos atan asinh acosh atanh rint invert bitwise_invert bitwise_not",
    "r": "ceil floor trunc signbit exp2 fabs cbrt deg2rad rad2deg degrees radians modf",
    "i": "bitwise_count",
    "f": "reciprocal",
    "z": "positive",
}
_BINARY = {
    "a": "add subtract multiply equal not_equal logical_and logical_or logical_xor",
    "A": "divide true_divide",
    "r": "maximum minimum fmax fmin less less_equal greater greater_equal arctan2 atan2 copysign "
    "hypot logaddexp logaddexp2 nextafter heaviside fmod bitwise_and bitwise_or bitwise_xor",
    "R": "floor_divide remainder mod divmod float_power",
    "i": "left_shift right_shift bitwise_left_shift bitwise_right_shift gcd lcm",
}
_REDUCTIONS = {
    "a": "all any count_nonzero",
    "A": "sum prod mean var std",
    "r": "max min amax amin ptp nanmax nanmin",
    "f": "sum mean std nansum nanprod nanmean nanvar nanstd",
    "R": "nansum nanprod nanmean nanvar nanstd",
}
_OPERATORS = {"a": "+ - * == !=", "A": "/", "r": "< <= > >= & | ^", "R": "// %", "i": "<< >>"}
_SCALAR_TYPES = """bool bool_ byte short intc int_ intp int8 int16 int32 int64 ubyte ushort uintc
uint uintp uint8 uint16 uint32 uint64 half single double float16 float32 float64 csingle cdouble
complex64 complex128"""


def _each(table):
    return [(family, name) for family, names in table.items() for name in names.split()]


CASES = [
    *(f"np.{name}({x}_o)" for x, name in _each(_UNARY)),
    *(f"np.{name}({x}_s, pick({x}2_t, {x}2_t, number))" for x, name in _each(_BINARY)),
    *(f"np.{name}({x}_s, axes, keepdims=flag)" for x, name in _each(_REDUCTIONS)),
    *(
        f"x, y = {x}_s, pick({x}2_t, number, {x}2_t.tolist()); x {op} y if flag2 else y {op} x"
        for x, op in _each(_OPERATORS)
    ),
    *(f"x = R_s; x {op}= pick(R2_t, number); x" for op in ["+", "-", "*", "/", "//", "%", "&"]),
    *(f"np.{name}(pick(3, [1, 2], b_o)), np.dtype(np.{name})" for name in _SCALAR_TYPES.split()),
    *(
        f"np.{name}.{call}"
        for x, name in _each(
            {
                "R": "add multiply subtract",
                "r": "maximum minimum fmax logical_and logical_or logical_xor",
                "i": "bitwise_and bitwise_xor",
                "F": "logaddexp hypot",
                "I": "gcd",
            }
        )
        for call in (f"reduce({x}_s, axis, keepdims=flag)", f"accumulate({x}_s, axis)")
    ),
    *(
        f"np.{name}.at({x}_NM, np.abs(L_k) % N, pick(True, np.resize({x}_NM, (k, M)))); 0"
        for x, name in _each(
            {"A": "add", "N": "subtract multiply", "r": "maximum minimum fmin", "i": "bitwise_or"}
        )
    ),
    *(
        f"np.fft.{name}({x}_NM, pick(None, K + 1), pick(0, -1), pick(None, 'ortho', 'forward'))"
        for x, name in _each({"Z": "fft ifft", "C": "irfft hfft", "F": "rfft ihfft"})
    ),
    *(
        f"np.fft.{name}({x}_NM4, *pick((), ((K, 3), (0, -1))))"
        for x, name in _each(
            {"Z": "fft2 ifft2 fftn ifftn", "C": "irfft2 irfftn", "F": "rfft2 rfftn"}
        )
    ),
    *(
        f"np.pad({x}_NM, pick(2, (k, 1), ((0, 7), (n, m))), {mode!r})"
        for x, mode in _each(
            {
                "a": "constant edge wrap reflect symmetric",
                "N": "maximum minimum mean median linear_ramp",
            }
        )
    ),
    *(
        f"np.quantile(N_NM, pick(0.3, 0.5, [0, 0.25, 0.9, 1]), pick(0, 1, None), method={name!r})"
        for name in [
            "lower",
            "higher",
            "nearest",
            "midpoint",
            "inverted_cdf",
            "averaged_inverted_cdf",
            "hazen",
            "weibull",
            "interpolated_inverted_cdf",
            "median_unbiased",
            "normal_unbiased",
        ]
    ),
]

_WRITTEN_OUT = Path(__file__).with_name("numpy_lines.txt").read_text(encoding="utf-8")
CASES += [line for line in _WRITTEN_OUT.splitlines() if line and not line.startswith("#")]


def _apart(line):
    """A line for each item of a last tuple, so that one item's error does not hide the others."""
    *before, last = ast.parse(line).body
    items = last.value.elts if isinstance(last.value, ast.Tuple) else [last]
    return ["; ".join(map(ast.unparse, [*before, item])) for item in items]


CASES = [part for line in CASES for part in _apart(line)]
