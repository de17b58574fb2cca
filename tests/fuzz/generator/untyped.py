"""Floats that have no type: literals, quotients of integers, and variables that start from them.

Such a float is Python's, bit for bit, where it flows into f64 or an integer. On the way to a
narrower float its steps may be done in f32, so there it only takes values that f32 holds exactly.
"""

from .expressions import COMPARISONS, Expressions, convert
from .scope import INTEGERS

_LITERALS = ["0.1", "0.3", "2.5", "1e-3", "1.7e9", "16777217.0"]
_FORMS = ["({0} + {1})", "({0} - {1})", "({0} * {1})", "({0} / 0.7)", "(-{0})", "abs({0})"]
_FORMS += ["min({0}, {1})", "max({0}, {1})"]


class Untyped(Expressions):
    def integer(self, scope):
        """An integer expression. Never a literal, since the compiler would fold its quotients."""
        if self.chance(0.5):
            return f"int({self.term(scope)})"
        return self.leaf(scope, self.pick(["i32", "i64", "u8"]), 0)

    def ratio(self, scope):
        """An untyped float that an integer takes part in."""
        forms = ["({0} / 3)", "({0} / {1})", "(1.0 / {0})", "({0} * 0.1)", "({0} + 0.5)"]
        form = self.pick([*forms, "sqrt({0} & 127)"])
        return form.format(*(self.integer(scope) for _ in range(form.count("{"))))

    def untyped(self, scope, depth=1):
        if depth <= 0 or not self.chance(0.6):
            if scope.untyped and self.chance(0.6):
                return self.recent(scope.untyped)
            return self.ratio(scope) if self.chance(0.6) else self.pick(_LITERALS)
        a, b = (self.untyped(scope, depth - 1) for _ in range(2))
        if self.chance(0.15):
            return f"({a} if {self.condition(scope, 0)} else {b})"
        return self.pick(_FORMS).format(a, b)

    def exactly_held(self, scope):
        """An untyped float that even f16 holds exactly."""
        form = self.pick(["(i8({}) / 4)", "(({} & 15) * 0.25)", "(u8({}) + 0.5)"])
        return form.format(self.integer(scope))

    def from_untyped(self, scope, type, part):
        """An expression of this type that an untyped float flows into. `part` writes others."""
        operator = self.pick("+-*/")
        if type in ("f16", "f32") and self.chance(0.6):
            return f"{type}({part(type)} {operator} {self.exactly_held(scope)})"
        if type in ("i8", "u8", "i16", "u16"):  # f32 would do for these
            return f"{type}(int({self.untyped(scope)}))"
        if type in INTEGERS:
            return f"{type}({self.untyped(scope)})"
        if type == "bool":
            return f"({self.integer(scope)} {self.pick(COMPARISONS)} {self.untyped(scope)})"
        value = self.untyped(scope, 2)
        wide = f"({part('f64')} {operator} {value})" if self.chance(0.6) else f"f64({value})"
        return convert(wide, "f64", type)

    def untyped_variable(self, scope):
        """A variable with no annotation, which changes under an `if` or in a loop."""
        name = self.name("x")
        self.emit(f"{name} = {self.pick(_LITERALS)}")

        def change(inner):
            inner.untyped.append(name)
            self.emit(f"{name} {self.pick(['=', '+=', '*='])} {self.untyped(inner)}")
            self.assign(inner)

        self.around(scope, change)
        # Whatever else reads it, this makes it flow into f64.
        self.define(scope, "f64", f"f64({name})")
        scope.untyped.append(name)

    def running_total(self, scope):
        """Starts a variable from a literal. Gives functions that write an update and a read of it.

        A total of f16 terms soon outgrows the whole numbers that f16 holds, but not those of f32.
        """
        name, type = self.name("x"), self.pick(["f32", "f64", "f16", "f16", "i32", None, None])
        start, form, result = self.pick(["0.0", "1.0"]), "{0} += {1}", type or "f64"
        if type == "i32":
            start, form, result = "inf", "{0} = min({0}, {1})", "i64"

        def update(inner):
            if type is None:
                term = self.ratio(inner)
            elif type == "f16":
                term = f"f16(u8({self.expression(inner, 'i32', 1)}) | 129)"
            else:
                term = self.expression(inner, type, 1)
            self.emit(form.format(name, term))

        self.emit(f"{name} = {start}")
        result = "f32" if result == "f16" else result
        return update, lambda: self.define(scope, result, f"{result}({name})")
