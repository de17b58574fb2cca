"""Each operation of `dsl.ir.ops` in C, with the result that NumPy gives, on every device.

C leaves signed overflow, wide shifts, division by zero and casts out of range undefined, and the
vendors disagree about them. So such an operation calls a small helper function, unless the IR marks
it as `exact`.
"""

from __future__ import annotations

from dataclasses import dataclass

from ...dsl.ir.ops import BIN_MASK, OPERATIONS
from ...dsl.signature import Math
from ...dsl.types import BOOL, F16, F32, F64, U32, Scalar, scalar
from ..low import WIDTH
from ..target import Target
from .unit import Unit

# C's precedence; a higher number binds tighter.
CHOICE, OR, AND, BITS, COMPARE, SHIFT, SUM, PRODUCT, UNARY, ATOM = range(10)

_INFIX = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "floordiv": ("/", PRODUCT),
    "mod": ("%", PRODUCT),
    "and": ("&", BITS),
    "or": ("|", BITS),
    "xor": ("^", BITS),
    "shl": ("<<", SHIFT),
    "shr": (">>", SHIFT),
    "eq": ("==", COMPARE),
    "ne": ("!=", COMPARE),
    "lt": ("<", COMPARE),
    "le": ("<=", COMPARE),
    "gt": (">", COMPARE),
    "ge": (">=", COMPARE),
}
_RENAMED = {"abs": "fabs", "round": "rint"}
_FAST = {"exp", "exp2", "log", "log2", "log10", "sin", "cos", "sqrt", "rsqrt"}


@dataclass(frozen=True)
class Code:
    """A C expression, with the precedence of its outermost operator and its value if it has one."""

    text: str
    level: int = ATOM
    constant: object = None

    def at(self, level: int) -> str:
        """The text, in parentheses unless it binds at least as tightly as `level`."""
        return self.text if self.level >= level else f"({self.text})"


def call(name: str, *args: Code | str) -> Code:
    text = f"{name}({', '.join(a if isinstance(a, str) else a.text for a in args)})"
    return Code(text, UNARY if name.startswith("(") else ATOM)


def infix(symbol: str, level: int, a: Code, b: Code) -> Code:
    # Few readers know how shifts, masks and comparisons rank, so mixing them gets parentheses.
    plain = level in (SUM, PRODUCT, AND, OR)
    left, right = (
        (level, level + 1) if plain else (SUM, SUM) if level == COMPARE else (UNARY, UNARY)
    )
    return Code(f"{a.at(left)} {symbol} {b.at(right)}", level)


def prefix(symbol: str, a: Code) -> Code:
    doubled = symbol == "-" and a.text.startswith("-")
    return Code(f"{symbol}{a.at(ATOM if doubled else UNARY)}", UNARY)


def _negated(name: str, args: list[Code]) -> Code | None:
    """The `x` of an operation that is `-x`, `0 - x`, `x * -1` or `x // -1`."""
    first, last = args[0], args[-1]
    if name == "neg" or (name, first.constant) in (("sub", 0), ("mul", -1)):
        return last
    return first if name in ("mul", "floordiv") and last.constant == -1 else None


class Arithmetic:
    def __init__(self, unit: Unit, target: Target, math: Math) -> None:
        self.unit, self.target, self.math = unit, target, math

    def convert(self, a: Code, to: Scalar) -> Code:
        """C's own cast."""
        return prefix(f"({self.unit.type(to)})", a)

    def _helper(
        self, name: str, type: Scalar, args: list[Code], body: str, result: Scalar | None = None
    ) -> Code:
        """Calls a helper function with this `body`, whose parameters are `a`, `b` and `c`.

        In `body`, `(T)` casts to the operands' type, and `(U)` to an unsigned type of at least that
        width and at least 32 bits.
        """
        c_type = self.unit.type(type)
        unsigned = self.unit.type(scalar("uint", max(32, type.bits)))
        text = body.replace("(T)", f"({c_type})").replace("(U)", f"({unsigned})")
        params = ", ".join(f"{c_type} {param}" for param in "abc"[: len(args)])
        returns = self.unit.type(result or type)
        return call(self.unit.helper(f"{name}_{type.name}", returns, params, lambda: text), *args)

    def operation(self, name: str, type: Scalar, args: list[Code], *, exact: bool = False) -> Code:
        """Applies an operation to operands of this `type`. An f16 is computed in f32."""
        test = OPERATIONS[name].test
        if type is F16:
            wide = self.operation(name, F32, [self.cast(arg, F16, F32) for arg in args])
            return wide if test else self.cast(wide, F32, F16)
        if test and name in _INFIX:
            return infix(*_INFIX[name], *args)
        if type is BOOL:
            if name == "not":
                return prefix("!", args[0])
            return infix(*_INFIX[{"min": "and", "max": "or"}.get(name, name)], *args)
        if type.kind == "float":
            return self._float(name, type, args)
        return self._integer(name, type, args, exact)

    def on_vectors(self, name: str, result: Scalar, args: list[Code]) -> Code:
        """An operation on OpenCL's vector types. Their operators wrap, and true is -1."""
        type = self.unit.type(result)
        if name in _INFIX:
            return infix(*_INFIX[name], *args)
        match name:
            case "neg" | "not":
                return prefix("-" if name == "neg" else "~", args[0])
            case "splat":
                return Code(f"({type})({args[0].text})", UNARY)
            case "ramp":
                steps = (f"{k} * {args[0].at(UNARY)}" for k in range(WIDTH))
                return Code(f"({type})({', '.join(steps)})", UNARY)
            case "lane" | "even" | "odd":
                return Code(f"{args[0].at(ATOM)}.{f's{args[-1].text}' if name == 'lane' else name}")
        functions = {"cast": f"convert_{type}", "bitcast": f"as_{type}", **_RENAMED}
        return call(functions.get(name, name), *args)

    def _integer(self, name: str, type: Scalar, args: list[Code], exact: bool) -> Code:
        signed, bits, by = type.kind == "int", type.bits, args[-1].constant
        # Whether C's own operator is sure to give the right result.
        own = exact or name in ("and", "or", "xor", "not")
        if name in ("add", "sub", "mul", "neg"):
            own = (
                own
                or (not signed and bits >= 32)
                or (bits < 32 and (name, type.name) != ("mul", "u16"))
            )
        elif name in ("floordiv", "mod"):
            own = own or (not signed and bool(by))
        elif name in ("shl", "shr"):
            own = own or (isinstance(by, int) and 0 <= by < bits and (name == "shr" or not signed))
        if own:
            unary = {"neg": "-", "not": "~"}
            result = prefix(unary[name], args[0]) if name in unary else infix(*_INFIX[name], *args)
            return self.convert(result, type) if bits < 32 else result
        if self.target.trusts_abs and bits >= 32 and (value := _negated(name, args)):
            # In PTX, so that the compiler cannot make `abs` of a user's `-x if x < 0 else x`.
            register = "l" if bits == 64 else "r"
            negate = f'asm("neg.s{bits} %0, %0;" : "+{register}"(a));'
            return self._helper("neg", type, [value], f"{negate}\nreturn a;")
        if name in ("min", "max") and bits >= 32:
            return call(name, *args)
        if name == "abs" and not signed:
            return args[0]
        mask = f"(U)a & {(1 << bits) - 1}U" if bits < 32 else "(U)a"
        popcount, clz = self.unit.dialect.bit_counts[max(32, bits)]
        bodies = {
            "add": "return (T)((U)a + (U)b);",
            "sub": "return (T)((U)a - (U)b);",
            "mul": "return (T)((U)a * (U)b);",
            "neg": "return (T)(0 - (U)a);",
            "abs": "return (T)min((U)a, 0 - (U)a);",  # not `?:`, for `Target.trusts_abs`
            "min": "return a < b ? a : b;",
            "max": "return a > b ? a : b;",
            "floordiv": "return b == 0 ? 0 : a / b;",
            "mod": "return b == 0 ? 0 : a % b;",
            "shl": f"return (U)b < {bits} ? (T)((U)a << b) : 0;",
            "shr": f"return (U)b < {bits} ? a >> b : {'a < 0 ? -1 : 0' if signed else '0'};",
            "popcount": f"return (T){popcount}({mask});",
            "clz": f"return (T)({clz}({mask}) - {max(0, 32 - bits)});",
            "add_binned": (
                f"const int first = a & {BIN_MASK}, second = b & {BIN_MASK};\n"
                "return first == second ? a + b - second : first > second ? a : b;"
            ),
        }
        if signed:
            bodies["floordiv"] = (
                "if (b == 0) return 0;\nif (b == -1) return (T)(0 - (U)a);\n"
                "return a / b - (a % b != 0 && (a < 0) != (b < 0));"
            )
            bodies["mod"] = (
                "if (b == 0 || b == -1) return 0;\n"
                "return a % b != 0 && (a < 0) != (b < 0) ? a % b + b : a % b;"
            )
        return self._helper(name, type, args, bodies[name])

    def _float(self, name: str, type: Scalar, args: list[Code]) -> Code:
        if name in _INFIX:
            return infix(*_INFIX[name], *args)
        if name == "neg":
            return prefix("-", args[0])
        if name in ("min", "max", "fmin", "fmax"):
            return self._helper(name, type, args, self._extreme(name, type))
        if name == "isnan":
            return self._helper(name, type, args, "return a != a;", BOOL)
        if name in ("isinf", "isfinite"):
            size = self._float("abs", type, args)
            infinity = Code(self.unit.number(type, float("inf")), UNARY)
            return infix("==" if name == "isinf" else "<", COMPARE, size, infinity)
        if name == "signbit":
            return infix(
                "<", COMPARE, self.bitcast(args[0], type, scalar("int", type.bits)), Code("0")
            )
        if self.math == "fast" and type is F32 and name in _FAST and self.target.schedule == "gpu":
            name = self.unit.dialect.fast_prefix + name
        if name == "rsqrt" and self.math != "fast" and self.target.schedule == "cpu":
            return infix(
                "/", PRODUCT, Code(self.unit.number(type, 1.0)), self._float("sqrt", type, args)
            )
        suffix = self.unit.dialect.float_suffix * (type is F32)
        return call(_RENAMED.get(name, name) + suffix, *args)

    def _extreme(self, name: str, type: Scalar) -> str:
        skips_nan, which = name.startswith("f"), name[-3:]
        if type is F32 and self.target.nan_min_max:
            instruction = f"{which}{'' if skips_nan else '.NaN'}.f32 %0, %1, %2;"
            return f'float r;\nasm("{instruction}" : "=f"(r) : "f"(a), "f"(b));\nreturn r;'
        # Equal floats differ at most in the sign of a zero, so a tie is settled by combining their
        # bits.
        word = scalar("uint", type.bits)
        a, b = (self.bitcast(Code(operand), type, word) for operand in "ab")
        tie = self.bitcast(infix("|" if which == "min" else "&", BITS, a, b), word, type)
        nan = "b != b" if skips_nan else "a != a"
        return (
            f"return a == b ? {tie.text} : a {'<' if which == 'min' else '>'} b || {nan} ? a : b;"
        )

    def bitcast(self, a: Code, source: Scalar, to: Scalar) -> Code:
        if to is BOOL:
            return self.cast(a, source, to)
        if to.bits < 32 or (source.kind == "float") == (to.kind == "float"):
            return self.convert(a, to)
        self.unit.type(to)
        return call(self.unit.dialect.bitcasts[to.kind, str(to.bits)], a)

    def cast(self, a: Code, source: Scalar, to: Scalar) -> Code:
        if source is F16:
            wide = self._helper("to_f32", F16, [a], self._from_half(), F32)
            return wide if to is F32 else self.cast(wide, F32, to)
        if to is F16:
            if source.kind != "float":
                a, source = self.convert(a, F32), F32
            return self._helper("to_f16", source, [a], self._to_half(source), F16)
        if to is BOOL:
            return infix("!=", COMPARE, a, Code("0"))
        if source.kind == "float" and to.is_integer:
            return self._helper(f"to_{to.name}", source, [a], self._saturate(source, to), to)
        return self.convert(a, to)

    def _from_half(self) -> str:
        if self.target.converts_f16:
            return 'float r;\nasm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(a));\nreturn r;'
        return self.unit.dialect.f16_conversions["f16"]

    def _to_half(self, source: Scalar) -> str:
        if self.target.converts_f16:
            operand = "d" if source is F64 else "f"
            convert = f'asm("cvt.rn.f16.{source.name} %0, %1;" : "=h"(r) : "{operand}"(a));'
            return f"gk_f16 r;\n{convert}\nreturn r;"
        return self.unit.dialect.f16_conversions[source.name]

    def _saturate(self, source: Scalar, to: Scalar) -> str:
        """The body of a conversion that clips to the integer type's limits. NaN gives 0."""
        c_type = self.unit.type(to)
        if self.target.saturates_casts and to.bits >= U32.bits:
            kind = f"{'s' if to.kind == 'int' else 'u'}{to.bits}"
            operands = (
                f'"={"l" if to.bits == 64 else "r"}"(r) : "{"d" if source is F64 else "f"}"(a)'
            )
            convert = f'asm("cvt.rzi.{kind}.{source.name} %0, %1;" : {operands});'
            # The instruction turns NaN into 0 only if neither type has 64 bits.
            result = "a != a ? 0 : r" if 64 in (source.bits, to.bits) else "r"
            return f"{c_type} r;\n{convert}\nreturn {result};"
        low, high = (self.unit.number(to, limit) for limit in to.limits)
        floor, ceiling = (
            self.unit.number(source, float(n)) for n in (to.limits[0], to.limits[1] + 1)
        )
        return f"return a > {floor} ? (a < {ceiling} ? ({c_type})a : {high}) : a != a ? 0 : {low};"
