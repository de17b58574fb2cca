"""Statements on scalars, and control flow."""

from .expressions import convert
from .scope import Scope, kind
from .untyped import Untyped

_AUGMENTED = {"int": "+= -= *= ^= //=", "float": "+= -= *=", "complex": "+= *=", "bool": "|= &="}


class Statements(Untyped):
    def statements(self, scope, more, least=1):
        """Writes `least` statements, and then up to four others, each with the chance `more`."""

        def another():
            return self.chance(more) and self.statement(scope)

        for _ in range(least):
            self.choices.part(lambda: self.statement(scope))
        for _ in range(4):
            if not self.choices.part(another):
                break

    def statement(self, scope):
        kinds = [self.let, self.assign, self.store]
        if scope.level == "iteration":
            kinds += [self.store, self.update, self.update]
        if scope.depth < 4 and not (self.simple and scope.level == "iteration"):
            kinds += [self.branch, self.loop, self.jump, self.rarity, self.snapshot]
            kinds += [self.local_array] * (scope.level != "helper")
            kinds += [self.untyped_variable, self.total] * self.chance(0.5)
        names = [self.swap, self.rebind, self.carry] + [self.borrow] * self.chance(0.4)
        names = names * (scope.depth < 4) + [self.triple] * 2 * (scope.triple is not None)
        if scope.level == "kernel" and not self.single:
            kinds += [self.nest] * 5 + [self.group, self.stencil, self.stage, self.beside]
            kinds += [self.array_statement] * 5 + names + [self.by_rows] * 2 * (not self.simple)
        elif scope.level == "group":
            kinds += [self.nest] * 5 + [self.array_statement] * 2 + [self.update] + names
            kinds += [self.beside] * (scope.depth < 3)
        elif scope.level == "iteration" and not self.simple:
            kinds += names + [self.array_statement] * 2 * bool(scope.free)
            kinds += [self.nest] * (scope.depth == 2 and bool(scope.free))
        before = len(self.lines)
        for _ in range(3):
            self.pick(kinds)(scope)
            if len(self.lines) > before:
                return True
        self.let(scope)
        return True

    def rarity(self, scope):
        kinds = [self.pair, self.vector, self.in_place, self.assertion]
        self.pick(kinds + [self.struct] * 4 * bool(self.fields))(scope)

    def define(self, scope, type, value, *, variable=True):
        name = self.name("x")
        self.emit(f"{name}: {type} = {value}" if variable else f"{name} = {value}")
        scope.values[name] = type
        self.unread.append(name)
        if variable:
            scope.variables[name] = type
        return name

    def output(self, scope, type, most=2):
        """An expression to store or fold, which keeps earlier statements from being dead code."""
        text = self.expression(scope, type, 1 if self.unread else 2)
        for name in [name for name in self.unread if name in scope.values][-most:]:
            self.unread.remove(name)
            value = convert(name, scope.values[name], type)
            text = f"({value} {'^' if type == 'bool' else '+'} {text})"
        return text

    def snapshot(self, scope):
        """A copy of a variable that changes before the copy is read."""
        if not scope.variables:
            self.define(scope, type := self.type(), self.expression(scope, type, 1))
        name, type = self.recent(list(scope.variables.items()))
        for last in (False, True):
            change = f"{name} {self.operator(type)} {self.expression(scope, type, 1)}"
            self.guarded([self.condition(scope, 0)] * self.chance(0.7), change)
            if not last:
                self.define(scope, type, name, variable=False)

    def let(self, scope):
        if self.chance(0.3):
            self.define(scope, "i64", f"int({self.term(scope)})", variable=self.chance(0.5))
        else:
            type = self.type()
            self.define(scope, type, self.expression(scope, type), variable=self.chance(0.6))

    def operator(self, type):
        return self.pick(_AUGMENTED[kind(type)].split()) if self.chance(0.4) else "="

    def assign(self, scope):
        if scope.variables:
            name, type = self.recent(list(scope.variables.items()))
            self.emit(f"{name} {self.operator(type)} {self.output(scope, type)}")
            self.unread += [name] * (name not in self.unread)

    def pair(self, scope):
        """A tuple assignment, whose right side is read before its left is written."""
        places = [*scope.variables.items(), *scope.owned.items()]
        if len(places) >= 2:
            (a, first), (b, second) = self.pick(places), self.pick(places)
            values = f"{self.expression(scope, first, 1)}, {self.expression(scope, second, 1)}"
            if self.chance(0.4):
                self.declarations["both"] = "def both[T, U](d: T, e: U):\n    return d, e"
                values = f"both({values})"
            self.emit(f"{a}, {b} = {values}")

    def in_place(self, scope):
        places = [p for p in [*scope.variables.items(), *scope.owned.items()] if p[1] != "real"]
        if places:
            place, type = self.pick(places)
            self.declarations["put"] = (
                "def put[T](d: mut T, e: T):\n    if d == e:\n        return\n    d = e"
            )
            self.emit(f"put({place}, {self.expression(scope, type, 1)})")

    def vector(self, scope):
        """A fixed array, which is a value."""
        name, type = self.name("x"), self.ordered_type()

        def items(form="[{}, {}, {}]"):
            return form.format(*(self.expression(scope, type, 0) for _ in range(form.count("{"))))

        first = items(self.pick(["[{}, {}, {}]", "[{}] * 3", "[{}] + [{}, {}]"]))
        self.emit(f"{name}: {type}[3] = {first}")
        self.emit(f"{name} = {self.operation(type, lambda: name, items)}")
        self.emit(f"{name}[{self.term(scope)} % 3] += {self.expression(scope, type, 1)}")
        for known in (scope.values, scope.variables):
            known |= {f"{name}[{k}]": type for k in (0, 2)}
        self.define(scope, type, f"{type}({self.pick(['sum', 'max'])}({name}))")

    def struct(self, scope):
        first = self.fields[0][0]
        stored = [p.removesuffix(first) for p in [*scope.owned, *scope.variables]]
        writable = scope.owned | scope.variables
        stored = [p for p in stored if all(p + path in writable for path, _ in self.fields)]
        if stored and self.chance(0.7):
            return self.emit(f"{self.pick(stored)} = {self.record(scope)}")
        name = self.name("x")
        self.emit(f"{name} = {self.record(scope)}")
        scope.records.append(name)
        for known in (scope.values, scope.variables):
            known |= {name + path: type for path, type in self.fields}

    def assertion(self, scope):
        """Most hold, for a reason that the compiler cannot see."""
        if self.chance(self.risk * 3):
            return self.emit(f'assert {self.condition(scope)}, "it may fail"')
        value = self.expression(scope, "i32", 1)
        self.emit(f"assert {value} * {value} & 2 == 0")

    def store(self, scope):
        tests = []
        if scope.owned and not (scope.free and self.chance(0.5)):
            place, type = self.pick(list(scope.owned.items()))
        elif scope.free:
            array = self.recent(scope.free)
            place, type = self.element(scope, array, tests), array.type
        else:
            return
        self.guarded(tests, f"{place} {self.operator(type)} {self.output(scope, type)}")

    def update(self, scope):
        if scope.updates:
            self.pick(scope.updates)(scope)

    def body(self, scope, inner, more):
        """A block that ends by leaving a mark outside itself, or it would be dead code."""
        self.statements(inner, more)
        self.read_back(inner, scope)
        if self.chance(0.7):
            inner.variables = {k: v for k, v in inner.variables.items() if k in scope.variables}
            self.pick([self.assign, self.store, self.update])(inner)

    def branch(self, scope):
        with self.block(f"if {self.condition(scope)}"):
            self.body(scope, scope.inner(), 0.2)
        if self.chance(0.1):
            with self.block(f"elif {self.condition(scope)}"):
                self.body(scope, scope.inner(), 0)
        if self.chance(0.3):
            with self.block("else"):
                self.body(scope, scope.inner(), 0)

    def jump(self, scope):
        if scope.jumps:
            self.guarded([self.condition(scope)], self.pick(scope.jumps))

    def around(self, scope, write):
        """Has `write(inner)` fill a block that runs once, many times or never."""

        def conditional(scope):
            with self.block(f"if {self.condition(scope, 0)}"):
                write(scope.inner())
            if self.chance(0.2):
                with self.block("else"):
                    write(scope.inner())

        way = self.pick(["loop", "if", "loop", "if", "both"])
        if way == "if":
            return conditional(scope)
        self.loop(scope, write if way == "loop" else conditional)

    def total(self, scope):
        update, read = self.running_total(scope)
        self.around(scope, update)
        read()

    def loop(self, scope, write=None):
        name = self.name("p")
        write = write or (lambda inner: self.body(scope, inner, 0.35))
        inner = scope.inner(jumps=(*scope.jumps, "break", "continue"))
        few = f"{self.expression(scope, 'i64', 1)} % 4"
        if self.chance(0.25):
            self.emit(f"{name} = 0")
            inner.values[name] = "i64"
            with self.block(f"while {name} < {few}"):
                self.emit(f"{name} += 1")
                write(inner)
            scope.values[name] = "i64"
            return
        at = self.term(scope)
        ranges = ["3", few, f"{few}, -1, -1", f"{at}, {at} + 5, 2", f"4, {few}, -1 - {few}"]
        ranges += [f"1, {few}, 1 if {self.condition(scope, 0)} else -1"]
        if scope.level == "iteration" and scope.depth < 3:
            ranges += ["k", "k", "min(m, 9)"]
        bounds = self.pick(ranges)
        inner.values[name], inner.indices[name] = "i64", bounds
        with self.block(f"for {name} in range({bounds})"):
            write(inner)

    def helper(self):
        name, params, result = self.name("g"), {"d": self.type(), "e": self.type()}, self.type()
        scope = Scope(dict(params), variables=dict(params), level="helper", depth=2)
        scope.jumps = (f"return {self.literal(result)}",)
        listed = ", ".join(f"{param}: {type}" for param, type in params.items())
        with self.declaring(name, f"def {name}({listed}) -> {result}"):
            self.statements(scope, 0.4)
            self.emit(f"return {self.output(scope, result)}")
        self.helpers.append((name, list(params.values()), result))
