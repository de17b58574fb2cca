"""Makes random programs that are well typed and free of races, so that they have one answer.

A parallel loop first picks the arrays that it writes. It touches those only at its own element, or
only by one kind of scatter, and may read the others anywhere.
"""

import random
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

INTEGERS = ["i64", "i64", "i32", "i32", "i32", "u32", "u8", "i8", "i16", "u16", "u64"]
FLOATS = ["f32", "f32", "f32", "f32", "f64", "f64", "f16"]
SCALARS = {"s": "i64", "t": "i32", "r": "f32"}
COMPARISONS = ["<", "<=", ">", ">=", "==", "!="]

PRELUDE = """\
struct Line:
    slope: f32
    start: f32

@reduction(identity=Line(1.0, -0.0))
def chain(a: Line, b: Line) -> Line:
    return Line(a.slope * b.slope, a.start * b.slope + b.start)

const TABLE = [3, 1, 4, 1, 5, 9, 2, 6]
"""


@dataclass(frozen=True)
class Array:
    name: str
    type: str
    shape: tuple
    writable: bool = True
    depth: int = 0  # of the block that makes it


@dataclass
class Scope:
    """What a statement may use."""

    values: dict = field(default_factory=dict)  # name to type
    indices: dict = field(default_factory=dict)  # name to the size that it stays below
    variables: dict = field(default_factory=dict)  # the values that may be assigned
    arrays: list = field(default_factory=list)  # to read anywhere
    free: list = field(default_factory=list)  # to write anywhere
    owned: dict = field(default_factory=dict)  # element to type, to read and write
    updates: list = field(default_factory=list)  # functions that give a fold or a scatter
    jumps: tuple = ()
    level: str = "kernel"  # or group, iteration, helper
    depth: int = 0

    def inner(self, **changes):
        copies = {k: v.copy() for k, v in vars(self).items() if isinstance(v, dict | list)}
        return replace(self, **{**copies, "depth": self.depth + 1, **changes})


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.lines, self.indent, self.count, self.helpers = [], 0, 0, []
        self.risk = self.pick([0, 0, 0.03, 0.15])  # of a subscript that nothing keeps in bounds
        self.simple = self.chance(0.4)  # straight code, which is what schedules pack and merge
        plane = self.type()
        self.parameters = [
            Array("a", self.type(), ("n", "m"), False),
            Array("b", self.type(), ("n",), False),
            Array("c", self.pick(["i32", "i64", "u8"]), ("k",), False),
            Array("u", plane, ("n", "m")),
            Array("v", plane, ("n", "m")),
            Array("y", self.type(), ("n",)),
            Array("z", self.type(), ("m",)),
            Array("h", self.pick(INTEGERS), ("k",)),
        ]

    def chance(self, share):
        return self.random.random() < share

    def type(self):
        return self.pick(self.pick([INTEGERS, FLOATS]))

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def emit(self, line):
        self.lines.append("    " * self.indent + line)

    @contextmanager
    def block(self, head):
        self.emit(head + ":")
        self.indent += 1
        yield
        self.indent -= 1

    # Expressions

    def literal(self, type):
        if type in FLOATS:
            return f"{type}({self.pick([0.0, 0.5, 1.0, -1.25, 3.0, 0.1, 100.0])})"
        bits = int(type[1:]) - (type[0] == "i")
        choices = [0, 1, 1, 2, 3, 4, 7, 31, 100, 2**bits - 1, 2 ** (bits // 2)]
        return f"{type}({self.pick(choices + [-1, -3, -(2**bits)] * (type[0] == 'i'))})"

    def leaf(self, scope, type, depth):
        if scope.arrays and self.chance(0.45):
            array = self.pick(scope.arrays)
            tests = []
            text, found = self.element(scope, array, tests, depth), array.type
            if tests:
                text = f"({text} if {' and '.join(tests)} else {self.literal(found)})"
        elif self.chance(0.15):
            return self.literal(type)
        else:
            named = [*scope.values.items(), *scope.owned.items()]
            text, found = self.pick(named[-4:] if self.chance(0.6) else named)
        return text if found == type else f"{type}({text})"

    def expression(self, scope, type, depth=2):
        if depth <= 0 or self.chance(0.15):
            return self.leaf(scope, type, depth)

        def part(type=type):
            return self.expression(scope, type, depth - 1)

        roll = self.random.random()
        if roll < 0.1:
            return f"{type}({part(self.type())})"
        if roll < 0.2:
            return f"({part()} if {self.condition(scope, depth - 1)} else {part()})"
        if roll < 0.3:
            return f"{self.pick(['min', 'max'])}({part()}, {part()})"
        if roll < 0.36:
            return f"{self.pick(['-', 'abs', 'sqrt' if type in FLOATS else '~'])}({part()})"
        if roll < 0.44 and self.helpers:
            name, params = self.pick(self.helpers)
            return f"{type}({name}({', '.join(map(part, params))}))"
        if roll < 0.45:
            return f"[{part()}, {part()}][{part('i64')} & 1]"
        if roll < 0.47:
            return f"{type}(TABLE[{part('i64')} & 7])"
        operators = "+ + - * /" if type in FLOATS else "+ + - - * * // % & | ^ << >>"
        right = self.literal(type) if self.chance(0.3) else part()
        return f"({part()} {self.pick(operators.split())} {right})"

    def condition(self, scope, depth=1):
        if depth > 0 and self.chance(0.3):
            a, b = (self.condition(scope, depth - 1) for _ in range(2))
            return self.pick([f"({a} and {b})", f"({a} or {b})", f"(not {a})"])
        if scope.indices and self.chance(0.5):
            a, b = self.pick(list(scope.indices)), self.term(scope)
        else:
            type = self.type()
            a, b = (self.expression(scope, type, depth) for _ in range(2))
        return f"({a} {self.pick(COMPARISONS)} {b})"

    def term(self, scope):
        """A small integer of the kind that proofs reason about."""
        wide = [name for name, type in scope.values.items() if type == "i64"]
        if not wide:
            return "2"
        a, b = self.pick([*scope.indices, *scope.indices, *wide]), self.pick(wide)
        by = self.pick([1, 1, 2, 3, 4])
        forms = [a, f"{a} + {by}", f"{a} - {by}", f"{a} + {b}", f"{a} - {b}", f"{a} * {by + 1}"]
        forms += [f"{a} // {by + 1}", f"{a} >> {by}", f"{b} - 1 - {a}", f"{a} // {b}", f"{a} * {b}"]
        forms += [f"min({a}, {b})", f"max({a} - {by}, 0)", f"abs({a} - {b})", f"{a} & {2 * by + 1}"]
        forms += [f"int({self.pick(INTEGERS)}({a}) + {by})", f"{a} % {b}", f"{a} ^ {by}"]
        return f"({self.pick(forms)})"

    def subscript(self, scope, size, tests, depth):
        fitting = [name for name, bound in scope.indices.items() if bound == size]
        if fitting and self.chance(0.9 if self.simple else 0.55):
            return self.pick(fitting[-2:])
        plain = depth < 0 or self.chance(0.7)
        at = self.term(scope) if plain else self.expression(scope, "i64", depth - 1)
        if self.chance(self.risk):
            return at
        roll = self.random.random()
        if roll < 0.6:
            low, high = self.pick(
                [(f"0 <= {at}", f"{at} < {size}"), (f"{at} > -1", f"{size} > {at}")]
            )
            slack = self.pick([[low], [high], [low, f"{at} <= {size}"]])
            tests += slack if self.chance(self.risk) else [low, high]
            return at
        return f"{at} % {size}" if roll < 0.8 else f"clip({at}, 0, {size} - 1)"

    def element(self, scope, array, tests, depth=0):
        places = [self.subscript(scope, size, tests, depth) for size in array.shape]
        return f"{array.name}[{', '.join(places)}]"

    def whole(self, scope, shape, type, slices, depth=2):
        """An array expression, with each operand cut by one of `slices`."""
        if depth and self.chance(0.75):
            a = self.whole(scope, shape, type, slices, depth - 1)
            b = self.whole(scope, shape, type, slices, depth - 1)
            if self.chance(0.25):
                b = self.expression(scope, type, 1)
            forms = [f"({a} + {b})", f"({a} - {b})", f"({a} * {b})", f"max({a}, {b})"]
            return self.pick([*forms, f"where({a} > {b}, {a}, {self.literal(type)})"])
        array = self.pick([array for array in scope.arrays if array.shape == shape])
        text = f"{array.name}[{', '.join(self.pick(slices) for _ in shape)}]"
        if slices[0] == ":" and self.chance(0.1):
            text = f"roll({text}, {self.pick(['1', '-2', 't'])}, axis=0)"
        elif slices[0] == ":" and len(shape) == 2 and self.chance(0.15):
            sizes, flipped = ", ".join(shape), ", ".join(shape[::-1])
            text = self.pick([f"reshape({text}.T, ({sizes}))", f"reshape({text}, ({flipped})).T"])
        return text if array.type == type else f"{type}({text})"

    # Statements

    def statements(self, scope, count):
        for _ in range(count):
            self.statement(scope)

    def statement(self, scope):
        kinds = [self.let, self.assign, self.store]
        if scope.level == "iteration":
            kinds += [self.store, self.update, self.update]
        if scope.depth < 4 and not (self.simple and scope.level == "iteration"):
            kinds += [self.branch, self.loop, self.jump, self.local_array]
        if scope.level == "kernel":
            kinds += [self.nest] * 4 + [self.group] * 2 + [self.array_statement] * 3
            kinds += [self.swap, self.stencil]
        elif scope.level == "group":
            kinds += [self.nest] * 5 + [self.array_statement, self.update]
        elif scope.free and not self.simple:
            kinds += [self.array_statement, self.swap]
        before = len(self.lines)
        while len(self.lines) == before:
            self.pick(kinds)(scope)

    def define(self, scope, type, value, *, variable=True):
        name = self.name("x")
        self.emit(f"{name}: {type} = {value}")
        scope.values[name] = type
        if variable:
            scope.variables[name] = type
        return name

    def let(self, scope):
        if self.chance(0.3):
            self.define(scope, "i64", self.term(scope), variable=self.chance(0.5))
        else:
            type = self.type()
            self.define(scope, type, self.expression(scope, type))

    def assign(self, scope):
        if scope.variables:
            name, type = self.pick(list(scope.variables.items()))
            self.emit(f"{name} {self.pick(['=', '+=', '-='])} {self.expression(scope, type)}")

    def guarded(self, tests, line):
        if not tests:
            return self.emit(line)
        with self.block(f"if {' and '.join(tests)}"):
            self.emit(line)

    def store(self, scope):
        tests = []
        if scope.owned and (not scope.free or self.chance(0.5)):
            place, type = self.pick(list(scope.owned.items()))
        elif scope.free:
            array = self.pick(scope.free)
            place, type = self.element(scope, array, tests), array.type
        else:
            return
        self.guarded(tests, f"{place} {self.pick(['=', '=', '+='])} {self.expression(scope, type)}")

    def update(self, scope):
        if scope.updates:
            self.pick(scope.updates)(scope)

    def branch(self, scope):
        with self.block(f"if {self.condition(scope)}"):
            self.statements(scope.inner(), self.pick([1, 2]))
        if self.chance(0.4):
            with self.block("else"):
                self.statements(scope.inner(), 1)

    def jump(self, scope):
        if scope.jumps:
            self.guarded([self.condition(scope)], self.pick(scope.jumps))

    def loop(self, scope):
        name = self.name("p")
        inner = scope.inner(jumps=(*scope.jumps, "break", "continue"))
        few = f"{self.expression(scope, 'i64', 1)} % 4"
        if self.chance(0.25):
            self.emit(f"{name} = 0")
            inner.values[name] = "i64"
            with self.block(f"while {name} < {few}"):
                self.emit(f"{name} += 1")
                self.statements(inner, self.pick([1, 2]))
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
            self.statements(inner, self.pick([1, 2, 3]))

    def local_array(self, scope):
        if scope.level == "helper":
            return
        shapes = {
            "kernel": [("n",), ("m",), ("n", "m")],
            "group": [("m",), ("k",), ("40",), ("64",), ("8", "12"), ("300",)],
        }
        shape, type = self.pick(shapes.get(scope.level, [("4",), ("k",), ("2", "3")])), self.type()
        for _ in range(self.pick([1, 2])):
            array = Array(self.name("w"), type, shape, depth=scope.depth)
            fill = self.expression(scope, type, 0)
            self.emit(f"{array.name} = full(({', '.join(shape)},), {fill}, {type})")
            scope.arrays.append(array)
            scope.free.append(array)

    def swap(self, scope):
        pairs = [
            (a.name, b.name)
            for a in scope.free
            for b in scope.free
            if a != b and (a.type, a.shape) == (b.type, b.shape)
            # In a parallel loop, a name cannot outlive the array behind it.
            if a.depth == b.depth or scope.level == "kernel"
        ]
        if pairs:
            self.emit("{0}, {1} = {1}, {0}".format(*self.pick(pairs)))

    def array_statement(self, scope):
        if not scope.free:
            return
        target = self.pick(scope.free)
        shape, type, roll = target.shape, target.type, self.random.random()
        slices = self.pick([[":"], [":", ":", "::-1"], ["1:", ":-1"], ["1:-1", "2:", ":-2"]])
        if roll < 0.35:
            place = ", ".join(self.pick(slices) for _ in shape)
            value = self.whole(scope, shape, type, slices)
            self.emit(f"{target.name}[{place}] {self.pick(['=', '+='])} {value}")
        elif roll < 0.55:
            value = self.whole(scope, shape, type, slices)
            self.define(scope, type, f"{type}(sum({value}))")
        elif roll < 0.65 and len(shape) == 2:
            axis = self.pick([0, 1])
            value = f"sum({self.whole(scope, shape, type, [':'])}, axis={axis})"
            self.new_array(scope, type, (shape[1 - axis],), f"{type}({value})")
        elif roll < 0.69 and type != "f16":
            value = f"cumulative_sum({self.whole(scope, shape, type, [':'], 1)}, axis=-1)"
            self.new_array(scope, type, shape, f"{type}({value})")
        elif roll < 0.77:
            self.emit(f"{target.name} = copy({self.whole(scope, shape, type, [':', '::-1'])})")
        else:
            self.new_array(scope, type, shape, self.whole(scope, shape, type, [":", "::-1"]))

    def new_array(self, scope, type, shape, value):
        array = Array(self.name("w"), type, shape, depth=scope.depth)
        self.emit(f"{array.name} = copy({value})")
        scope.arrays.append(array)
        scope.free.append(array)

    # Parallel loops

    def reduction(self, scope, inner, after):
        """Starts a reduction that `inner` may feed, and has `after` hold its result."""
        name, type = self.name("x"), self.type()
        if self.chance(0.12):
            self.emit(f"{name} = Line(1.0, 0.5)")
            type, after[f"{name}.start"] = "f32", "f32"
            form = "{0} = chain({0}, Line(0.99, {1}))"
        else:
            self.emit(f"{name}: {type} = {self.expression(scope, type, 0)}")
            after[name] = type
            forms = ["{0} += {1}"] * 3 + ["{0} = min({0}, {1})", "{0} = max({0}, {1})"]
            form = self.pick(forms + ["{0} ^= {1}", "{0} *= {1}"] * (type in INTEGERS))
        inner.updates.append(lambda at: self.emit(form.format(name, self.expression(at, type))))

    def scatter(self, inner, array):
        forms = ["{0} = min({0}, {1})", "{0} = max({0}, {1})"]
        form = self.pick(
            forms + ["{0} += {1}", "{0} += {1}", "{0} ^= {1}"] * (array.type in INTEGERS)
        )

        def write(scope):
            tests = []
            place = self.element(scope, array, tests, 1)
            self.guarded(tests, form.format(place, self.expression(scope, array.type, 1)))

        inner.arrays.remove(array)
        inner.updates.append(write)

    def axis(self, scope, size):
        few = f"{self.expression(scope, 'i64', 0)} % 5"
        parts = [f"range(1, {size})", f"range(1, {size} - 1)", f"range(0, {size}, 2)"]
        parts += [f"range({size} - 1, -1, -1)", f"{size} - {few}", f"range({few}, {size})"]
        return size if self.chance(0.7) else self.pick(parts)

    @contextmanager
    def parallel(self, scope, shape, level, hint=""):
        """Opens a loop over `shape`, with its reductions, scatters and own elements."""
        inner = scope.inner(level=level, variables={}, free=[], owned={}, updates=[])
        inner.jumps, after = ("continue",), {}
        names = [self.name("j") for _ in shape]
        for array in scope.free:
            if array.shape[: len(shape)] == shape and self.chance(0.7):
                inner.arrays.remove(array)
                rest = array.shape[len(shape) :]
                place = f"{array.name}[{', '.join(names)}]"
                if not rest:
                    inner.owned[place] = array.type
                elif level == "group":
                    after[Array(self.name("w"), array.type, rest, depth=inner.depth)] = place
                else:
                    inner.arrays.append(array)
            elif self.chance(0.12):
                self.scatter(inner, array)
        rows = {row: after.pop(row) for row in list(after)}
        for _ in range(self.pick([0, 0, 0, 1, 1, 2] if inner.owned or rows else [1, 1, 2])):
            self.reduction(scope, inner, after)
        axes = [(name, self.axis(scope, size)) for name, size in zip(names, shape, strict=True)]
        order, bounds = zip(*(axes[::-1] if self.chance(0.2) else axes), strict=True)
        inner.values |= dict.fromkeys(names, "i64")
        inner.indices |= zip(names, shape, strict=True)
        with self.block(f"for {', '.join(order)} in parallel({', '.join(bounds)}{hint})"):
            for row, place in rows.items():
                self.emit(f"{row.name} = {place}")
                inner.arrays.append(row)
                inner.free.append(row)
            yield inner
            for place, type in inner.owned.items():
                self.emit(f"{place} = {self.expression(inner, type)}")
            for update in inner.updates:
                update(inner)
        scope.values |= after

    def nest(self, scope):
        shape = self.pick([array.shape for array in scope.free] or [("m",)])
        with self.parallel(scope, shape, "iteration") as inner:
            self.statements(inner, self.pick([1] if self.simple else [1, 2, 3, 4]))

    def group(self, scope):
        hint = self.pick(["", "", "", ", threads=32", ", threads=8"])
        with self.parallel(scope, ("n",), "group", hint) as inner:
            if self.chance(0.7):
                self.local_array(inner)
            self.nest(inner)
            self.statements(inner, self.pick([0, 1, 2, 3, 4]))

    def stencil(self, scope):
        target = self.pick([array for array in scope.free if len(array.shape) == 2])
        sources = [a for a in scope.arrays if len(a.shape) == 2 and a != target]
        source, (i, j) = self.pick(sources), (self.name("j"), self.name("j"))
        reach = self.pick([1, 2])
        steps = [[self.random.randint(-reach, reach) for _ in "ij"] for _ in range(4)]
        terms = [f"{target.type}({source.name}[{i} + {p}, {j} + {q}])" for p, q in steps]
        axes = [f"range({reach}, {size} - {reach})" for size in "nm"]
        inner, after = scope.inner(level="iteration", updates=[]), {}
        inner.arrays.remove(target)
        inner.values |= {i: "i64", j: "i64"}
        inner.indices |= {i: "n", j: "m"}
        if self.chance(0.4):
            self.reduction(scope, inner, after)
        terms.append(self.expression(inner, target.type, 1))
        with self.block(f"for {i}, {j} in parallel({', '.join(axes)})"):
            self.emit(f"{target.name}[{i}, {j}] {self.pick(['=', '+='])} {' + '.join(terms)}")
            self.update(inner)
        scope.values |= after

    # Declarations

    def helper(self):
        name, params, result = self.name("g"), {"d": self.type(), "e": self.type()}, self.type()
        scope = Scope(dict(params), level="helper", depth=2)
        scope.jumps = (f"return {self.literal(result)}",)
        listed = ", ".join(f"{param}: {type}" for param, type in params.items())
        with self.block(f"def {name}({listed}) -> {result}"):
            self.statements(scope, self.pick([1, 2, 3]))
            self.emit(f"return {self.expression(scope, result)}")
        self.helpers.append((name, list(params.values())))

    def program(self):
        """The source of a kernel `run`, which takes `parameters` and then `SCALARS`."""
        for _ in range(0 if self.simple else self.pick([0, 1, 2])):
            self.helper()
        scope = Scope({"n": "i64", "m": "i64", "k": "i64", **SCALARS})
        scope.arrays += self.parameters
        scope.free += (array for array in self.parameters if array.writable)
        listed = [
            f"{array.name}: {'mut ' * array.writable}{array.type}[{', '.join(array.shape)}]"
            for array in self.parameters
        ]
        listed += (f"{name}: {type}" for name, type in SCALARS.items())
        head = len(self.lines)
        with self.block(""):
            self.statements(scope, self.pick([1, 2, 3]))
            self.pick([self.nest, self.group, self.stencil])(scope)
            # Every temporary and late value is returned, so that none is dead code.
            for array in scope.free[5:]:
                if self.chance(0.7):
                    self.define(scope, array.type, f"{array.type}(sum({array.name}))")
            results = list(scope.values.items())[-5:]
            self.emit(f"return {', '.join(name for name, _ in results)}")
        types = ", ".join(type for _, type in results)
        self.lines[head] = f"kernel run({', '.join(listed)}) -> ({types}):"
        return PRELUDE + "\n" + "\n".join(self.lines) + "\n"
