"""Expressions of a wanted type, with the same bits on every device."""

from .scope import FLOATS, INTEGERS, Writer, is_ordered, kind

COMPARISONS = ["<", "<=", ">", ">=", "==", "!="]


def _infix(operators):
    return [f"({{0}} {operator} {{1}})" for operator in operators.split()]


def _calls(names, arity=1):
    return [f"{name}({', '.join(['{0}', '{1}', '{2}'][:arity])})" for name in names.split()]


# Operations within one type, on scalars and arrays alike: the usual ones, then the rest.
_ORDERED = [*_calls("min max", 2), "(-{0})", "abs({0})"]
USUAL = {
    "int": [*_infix("+ + - - * * // % & | ^ << >>"), *_ORDERED, "({0} + 1)", "({0} * 3)"],
    "float": [*_infix("+ + + - - * * /"), *_ORDERED, "({0} * 0.1)", "(1 - {0})"],
    "complex": [*_infix("+ - *"), "conj({0})", "(-{0})"],
    "bool": [*_infix("& | ^ == !="), "logical_not({0})"],
}
_EITHER = ["clip({0}, {1}, {2})", "sign({0})", "({0} ** 2)", "min({0}, {1}, {2})"]
UNUSUAL = {
    "int": [
        *_EITHER,
        *["(~{0})", "({0} // 4)", "({0} % 7)", "({0} >> 1)", "({0} << i64({1}))"],
        "({0} ** ({1} & 63))",
        *["{T}(popcount({0}))", "{T}(clz({0}))"],
    ],
    "float": [
        *_EITHER,
        *_infix("// %"),
        *_calls("floor ceil trunc round"),
        *_calls("fmin fmax fmod", 2),
        *["sqrt(abs({0}))", "sqrt({0})", "({0} / 3)"],
        # The sign and payload of a NaN are the device's own, so nothing may show them.
        "copysign({0}, fmax({1}, -1.0))",
        "{T}(bitcast(u32({0}) * 2654435761, f32))",
        "{T}(bitcast(fmin(f32({0}), 9.0), i32) >> 20)",
        "{T}(fma(f32({0}), f32({1}), f32({2})))",
    ],
    "complex": [*_infix("/"), "({0} ** 2)", "({0} * 2)"],
    "bool": _calls("logical_and logical_or logical_xor", 2),
}
# Only in the reproducible mode are these the same everywhere.
TRANSCENDENTAL = [
    *_calls("exp exp2 expm1 log log1p log2 log10 erf sin cos tan asin acos atan"),
    *_calls("sinh cosh tanh asinh acosh atanh rsqrt"),
    *_calls("pow atan2 hypot", 2),
]


def convert(text, found, type):
    if found == type:
        return text
    if kind(found) == "complex" and kind(type) != "complex":
        text = f"({text}).imag"
    return f"{type}({text})"


class Expressions(Writer):
    def type(self):
        """Mostly one of the program's few types, so that not every operand is a cast."""
        return self.pick(self.pick([INTEGERS, FLOATS]) if self.chance(0.1) else self.palette)

    def ordered_type(self):
        type = self.type()
        return type if is_ordered(type) else "i32"

    def literal(self, type):
        if type == "bool":
            return self.pick(["False", "True"])
        if kind(type) == "complex":
            return f"{type}({self.pick([1.0, 0.0, -0.5])}, {self.pick([0.0, 1.0, 2.5])})"
        if type in FLOATS:
            rare = ["-0.0", "inf", "-inf", "nan", "1e-40", "pi"]
            usual = [1.0, 0.0, 0.5, -1.25, 3.0, 0.1, 100.0]
            return f"{type}({self.pick(rare if self.chance(0.06) else usual)})"
        bits = int(type[1:]) - (type[0] == "i")
        choices = [1, 0, 1, 2, 3, 4, 7, 31, 100, 2**bits - 1, 2 ** (bits // 2)]
        return f"{type}({self.pick(choices + [-1, -3, -(2**bits)] * (type[0] == 'i'))})"

    def leaf(self, scope, type, depth):
        if scope.arrays and self.chance(0.55):
            array, tests = self.recent(scope.arrays), []
            text, found = self.element(scope, array, tests, depth), array.type
            if tests:
                text = f"({text} if {' and '.join(tests)} else {self.literal(found)})"
        elif self.chance(0.85):
            text, found = self.recent([*scope.values.items(), *scope.owned.items()])
        else:
            return self.literal(type)
        return convert(text, found, type)

    def operation(self, type, first, other):
        """Applies an operation to `first()` and to as many `other()` as it needs."""
        forms = (UNUSUAL if self.chance(0.2) else USUAL)[kind(type)]
        if self.math == "reproducible" and self.unspecified and type in FLOATS and self.chance(0.3):
            forms = TRANSCENDENTAL
        form = self.pick(forms)
        if type in INTEGERS and self.chance(self.risk / 3):
            form = "({0} ** {1})"  # which fails its check if the power is negative
        rest = [other() for k in (1, 2) if f"{{{k}}}" in form]
        return form.format(first(), *rest, T=type)

    def expression(self, scope, type, depth=2):
        if depth <= 0 or not self.chance(0.8):
            return self.leaf(scope, type, depth)

        def part(type=type):
            return self.choices.part(lambda: self.expression(scope, type, depth - 1))

        def other():
            return self.literal(type) if self.chance(0.25) else part()

        def cast():
            found = self.type()
            return convert(part(found), found, type)

        def promotion():
            types = [self.ordered_type(), self.ordered_type()]
            a, b = (part("u32" if t == "u64" else t) for t in types)
            # The quotient of two integers is an untyped float.
            operator = self.pick("+-*/" if set(types) & set(FLOATS) else "+-*")
            return f"{type}({a} {operator} {b})"

        def untyped():
            return self.from_untyped(scope, type, part)

        def helper():
            if not self.helpers:
                return part()
            name, params, result = self.pick(self.helpers)
            return convert(f"{name}({part(params[0])}, e={part(params[1])})", result, type)

        def generic():
            self.declarations["mix"] = (
                "def mix[T](d: T, e: T, swap: const = False):\n"
                "    if swap:\n        return e\n    return d if d != e else T(1)"
            )
            return f"mix({part()}, {part()}{self.pick(['', ', swap=True'])})"

        def table():
            self.declarations["TABLE"] = "const TABLE = [3, 1, 4, 1, 5, 9, 2, 6]"
            return f"{type}(TABLE[{part('i64')} & 7])"

        def choice():
            return f"({part()} if {self.condition(scope, depth - 1)} else {part()})"

        def item():
            return f"[{part()}, {part()}][{part('i64')} & 1]"

        if self.chance(0.35):
            forms = [cast, cast, choice, choice, choice, promotion, helper, helper]
            return self.pick([*forms, untyped, untyped, generic, table, item])()
        return self.operation(type, part, other)

    def condition(self, scope, depth=1):
        if depth > 0 and self.chance(0.25):
            a, b = (self.condition(scope, depth - 1) for _ in range(2))
            return self.pick([f"({a} and {b})", f"({a} or {b})", f"(not {a})"])
        if scope.indices and self.chance(0.5):
            a, b = self.pick(list(scope.indices)), self.term(scope)
            if self.chance(0.15):
                return f"({self.term(scope)} <= {a} < {b})"
            return f"({a} {self.pick(COMPARISONS)} {b})"
        type = self.type()
        a = self.expression(scope, type, depth)
        if type == "bool":
            return a
        if type in FLOATS and self.chance(0.1):
            return f"{self.pick(['isnan', 'isinf', 'isfinite'])}({a})"
        if self.chance(0.06):
            return self.from_untyped(scope, "bool", None)
        if is_ordered(type) and self.chance(0.15):
            type = self.pick(FLOATS) if type in INTEGERS else self.pick(INTEGERS)
        comparison = self.pick(COMPARISONS if is_ordered(type) else ["==", "!="])
        return f"({a} {comparison} {self.expression(scope, type, depth - 1)})"

    def term(self, scope):
        """A small integer of the kind that proofs reason about."""
        wide = [name for name, type in scope.values.items() if type == "i64"]
        if not wide:
            return "1"
        a, b = self.pick([*scope.indices, *scope.indices, *wide]), self.pick(wide)
        by = self.pick([1, 1, 2, 3, 4])
        forms = [a, f"{a} + {by}", f"{a} - {by}"] * 2
        forms += [f"{a} + {b}", f"{a} - {b}", f"{a} * {by + 1}", f"{a} * {b}", f"{b} - 1 - {a}"]
        forms += [f"{a} // {by + 1}", f"{a} >> {by}", f"{a} // {b}", f"{a} % {b}", f"{a} ^ {by}"]
        forms += [f"min({a}, {b})", f"max({a} - {by}, 0)", f"abs({a} - {b})", f"{a} & {2 * by + 1}"]
        forms += [f"int({self.pick(INTEGERS)}({a}) + {by})", f"({a} - {by}) // 2"]
        forms += [f"({a} - {by}) % 3", f"{a} * 1073741824 // 1073741823"]
        return f"({self.pick(forms)})"

    def subscript(self, scope, size, tests, depth):
        fitting = [name for name, bound in scope.indices.items() if bound == size]
        if fitting and not self.chance(0.1 if self.simple else 0.4):
            index = self.pick(fitting[-2:])
            # Just outside at one end, where a proof that is off by one would miss it.
            return f"{index} {self.pick('+-')} 1" if self.chance(self.risk) else index
        if not fitting and self.chance(0.15):
            return self.pick(["0", "-1"])
        plain = depth < 0 or not self.chance(0.25)
        at = self.term(scope) if plain else self.expression(scope, "i64", depth - 1)
        if self.chance(self.risk / 3):
            return at
        way = self.pick(["%", "clip", "test", "test"])
        if way == "test":
            low, high = self.pick(
                [(f"0 <= {at}", f"{at} < {size}"), (f"{at} > -1", f"{size} > {at}")]
            )
            slack = [[low], [high], [low, f"{at} <= {size}"], [f"{at} >= -1", high]]
            tests += self.pick(slack) if self.chance(self.risk) else [low, high]
            return at
        return f"{at} % {size}" if way == "%" else f"clip({at}, 0, {size} - 1)"

    def position(self, scope, size):
        """A subscript that needs no test."""
        fitting = [name for name, bound in scope.indices.items() if bound == size]
        if fitting and not self.chance(0.15):
            return self.pick(fitting)
        return self.pick([f"{self.term(scope)} % {size}", "0", "-1"])

    def element(self, scope, array, tests, depth=0):
        return array.at([self.subscript(scope, size, tests, depth) for size in array.shape])

    def record(self, scope):
        """A value of the struct `S`."""
        wholes = [a for a in scope.arrays if a.path == self.fields[0][0]]
        wholes = [
            a for a in wholes if sum(b.record == a.record for b in scope.arrays) == len(self.fields)
        ]
        if wholes and self.chance(0.5):
            array = self.pick(wholes)
            places = [f"{self.term(scope)} % {size}" for size in array.shape]
            for axis, size in enumerate(array.shape):
                places[axis] = next(
                    (j for j, n in scope.indices.items() if n == size), places[axis]
                )
            return f"{array.record}[{', '.join(places)}]"
        if scope.records and self.chance(0.5):
            a, b = self.pick(scope.records), self.pick(scope.records)
            return a if a == b else f"({a} if {self.condition(scope, 0)} else {b})"
        return self.constructor.format(*(self.expression(scope, t, 0) for _, t in self.fields))
