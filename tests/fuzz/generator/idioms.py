"""The shapes of everyday kernels, which the middle end and the tiled schedules look for.

Random statements would seldom form a matrix product or a sparse row. So each method here writes the
outline of one such kernel, and leaves its types, its arithmetic and the code around it to chance.
An idiom adds the parameters that it needs.
"""

from contextlib import contextmanager

from .arrays import WHOLE
from .expressions import convert
from .loops import Loops
from .scope import Array, is_ordered, kind


class Idioms(Loops):
    def idiom(self, scope, name=None):
        kinds = [self.product, self.sparse_rows, self.nested_rows, self.long_rows] * 2
        kinds += [self.transpose, self.short_rows, self.filter, self.lattice, self.window]
        kinds += [self.sweep, self.bodies, self.wide_stencil, self.integrate]
        kinds += [self.normalise, self.nearest, self.distances, self.volume_stencil]
        kinds += [self.matrix_product] * 3 + [self.merge, self.merge, self.lookup, self.neighbours]
        kinds += [self.deposit]
        (getattr(self, name) if name else self.pick(kinds))(scope)

    def parameter(self, shape, type=None, stem="e", *, written=False):
        """A new parameter. `calls.py` fills those named `starts` and `columns` with subscripts."""
        array = Array(self.name(stem), type or self.type(), tuple(shape))
        self.added.append((array, written))
        return array

    def subscripts(self, stem, size):
        return self.parameter([size], self.pick(["i32", "i32", "i64", "u16"]), stem)

    def read(self, type, **places):
        """An element of a new parameter whose axes are the keywords, in either order."""
        sizes, places = zip(*list(places.items())[:: self.pick([1, 1, -1])], strict=True)
        array = self.parameter(sizes, self.type() if self.chance(0.2) else type)
        return array.at(places), array.type

    @contextmanager
    def each(self, scope, shape, level="iteration", axes=None):
        """A parallel loop that is sure to have an output. Gives its scope and its indices."""
        scope.add(self.parameter(shape, written=True))
        plain = not self.chance(0.1)
        with self.parallel(scope, shape, level, axes=axes, plain=plain) as inner:
            names = list(inner.indices)[-len(shape) :]
            self.aside(inner)
            yield inner, *names
            self.aside(inner)

    def aside(self, scope):
        """Now and then, code that a schedule must carry along, or that must rule it out."""
        if self.chance(0.15):
            self.pick([self.statement, self.let, self.assertion, self.jump])(scope)

    def mixed(self, type, operands):
        """An expression that uses all the operands, each a text and its type."""
        text, *others = (convert(*operand, type) for operand in operands)
        for other in others:
            new = self.operation(type, lambda text=text: text, lambda other=other: other)
            text = new if other in new else f"({new} {'^' if type == 'bool' else '+'} {other})"
        return text

    def accumulate(self, scope, type, bounds, operands):
        """A sequential loop that carries values. `operands(index)` gives what each turn reads."""
        totals = []
        for _ in range(self.pick([1, 1, 1, 2])):
            if scope.owned and self.chance(0.25):
                place, found = self.pick(list(scope.owned.items()))
                totals.append((place, found))
            else:
                start = self.expression(scope, type, 0) if self.chance(0.3) else self.literal(type)
                totals.append((self.define(scope, type, start), type))
        notes = None
        if self.chance(0.1):
            self.blank_array(scope, (self.pick(["k", "4", "600"]),), type)
            notes = scope.free[-1]
        name, inner = self.name("p"), scope.inner(jumps=("break", "continue"))
        inner.values[name], inner.indices[name] = "i64", bounds
        with self.block(f"for {name} in range({bounds})"):
            parts = operands(name)
            if self.chance(0.3):
                parts[0] = self.define(inner, parts[0][1], parts[0][0], variable=False), parts[0][1]
            if self.chance(0.15):
                parts.append((self.expression(inner, type, 1), type))
            for place, found in totals:
                value = self.mixed(found, parts)
                if is_ordered(found) and self.chance(0.15):
                    self.emit(f"{place} = {self.pick(['min', 'max'])}({place}, {value})")
                else:
                    tests = [self.condition(inner, 0)] if self.chance(0.1) else []
                    self.guarded(tests, f"{place} {'^=' if found == 'bool' else '+='} {value}")
            if notes:
                self.emit(f"{notes.name}[{name} % {notes.shape[0]}] = {self.mixed(type, parts)}")
            self.aside(inner)
            self.read_back(inner, scope)
        if notes:
            self.define(scope, type, f"{notes.name}[{self.pick(['0', '-1'])}]")
        for place, found in totals:
            if place in scope.owned:
                self.define(scope, found, place)

    def turns(self, size):
        return self.pick([size] * 4 + [f"1, {size}", f"{size} - 1", f"{size} - 1, -1, -1"])

    def product(self, scope):
        type, shape = self.type(), self.pick([("n", "m")] * 5 + [("2", "n", "m"), ("n", "2", "m")])
        self.planes = "products"
        with self.each(scope, shape) as (inner, *names):
            i, j = names[shape.index("n")], names[-1]

            def operands(p):
                more = [{"k": p}, {"n": i}, {"m": j, "k": p}] if self.chance(0.3) else []
                places = [{"n": i, "k": p}, {"k": p, "m": j}, *more[: self.pick([1, 2, 3])]]
                return [self.read(type, **place) for place in places]

            self.accumulate(inner, type, self.turns("k"), operands)

    def factor(self, scope, type, shape):
        """An operand of `@`: a parameter, which may be transposed or have work fused into it."""
        if self.chance(0.3):
            axes = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
            text = f"permute_dims({self.parameter([shape[a] for a in axes], type).name}, {axes})"
        else:
            text = self.parameter(shape, type).name + self.pick(["", "", "", "[..., ::-1]"])
        if self.chance(0.3):
            others = [self.parameter(shape[-1:], type).name, self.expression(scope, type, 0)]
            text = self.mixed(type, [(text, type), (self.pick(others), type)])
        return text

    def matrix_product(self, scope):
        """`@` on matrices or on stacks of them, with elementwise work before it and after it."""
        type, self.planes = self.type(), "matrices"
        type = "f64" if type == self.widened else "f32" if type == "bool" else type
        stacks = self.pick([((), ())] * 5 + [(("2",), ()), (("2",), ("2",)), ((), ("2",))])
        shape = (*max(stacks), "n", "m")
        factors = [
            self.factor(scope, type, (*stack, *sizes))
            for stack, sizes in zip(stacks, ("nd", "dm"), strict=True)
        ]
        # The manual gives neither the order of a complex `fma` nor the length of a stretch.
        if kind(type) == "complex" or self.chance(0.15):
            self.planes = self.pick(["matrices", "deep matrices"])
            factors = [self.summable(type, factor) for factor in factors]
        value = "(({}) @ ({}))".format(*factors)
        target = self.parameter(shape, type, written=True)
        if self.chance(0.2):  # it is used again, so it must be stored
            self.new_array(scope, type, shape, value)
            value = scope.free[-1].name
        others = [self.parameter(shape[-1:], type).name, target.name, self.literal(type)]
        parts = [(self.pick(others), type) for _ in range(self.pick([0, 1, 1, 2]))]
        value = self.mixed(type, [(value, type), *parts])
        if self.chance(0.15):
            self.define(scope, type, self.reduced(scope, type, value, shape))
        else:
            self.emit(f"{target.name}[...] {self.operator(type)} {value}")

    def transpose(self, scope):
        type, shape = self.type(), self.pick([("n", "m")] * 3 + [("2", "n", "m"), ("n", "2", "m")])
        self.planes = "tiles"
        sources = [self.parameter(shape[::-1], type) for _ in range(self.pick([1, 1, 2]))]
        if self.chance(0.3):
            target, axes = self.parameter(shape, written=True), tuple(range(len(shape)))[::-1]
            parts = [(f"permute_dims({source.name}, {axes})", type) for source in sources]
            return self.emit(f"{target.name}[...] = {self.mixed(target.type, parts)}")
        with self.each(scope, shape) as (inner, *names):
            for source in sources:
                axes = zip(names, shape, strict=True)
                places = [self.pick([j] * 4 + [f"{size} - 1 - {j}"]) for j, size in axes]
                self.define(inner, type, source.at(places[::-1]), variable=False)

    def sparse(self, scope, i):
        """The bounds of row `i`, and a function that gives what its entry reads."""
        type, starts = self.type(), self.subscripts("starts", "n + 1")
        values, columns = self.parameter(["l"], type), self.subscripts("columns", "l")
        ends = [starts.at([i]), starts.at([f"{i} + 1"])]
        if self.chance(0.2):
            ends[self.pick([0, 1])] += f" + {self.pick(['0', '1', f'{i} % 2'])} - 1"
        if self.chance(0.3):
            ends = [self.define(scope, "i64", f"int({end})", variable=False) for end in ends]

        def operands(p):
            parts = [(values.at([p]), type), self.read(type, m=columns.at([p]))]
            return parts[: self.pick([1, 2, 2, 2])] + [(i, "i64")] * self.chance(0.15)

        return type, ", ".join(ends), operands

    def sparse_rows(self, scope):
        with self.each(scope, ("n",)) as (inner, i):
            self.accumulate(inner, *self.sparse(inner, i))

    def nested_rows(self, scope):
        with self.each(scope, ("n",), "group") as (outer, i):
            type, bounds, operands = self.sparse(outer, i)
            with self.parallel(outer, ("l",), "iteration", axes=[f"range({bounds})"]) as inner:
                parts = operands(list(inner.indices)[-1])
                self.define(inner, type, self.mixed(type, parts), variable=False)
            self.unread += [name for name in outer.values if name not in inner.values]
            if self.chance(0.15):  # an array that the group keeps, of a size from an argument
                self.blank_array(outer, ("k",), type)
                self.store(outer)
                self.define(outer, type, f"{outer.free[-1].name}[{i} % k]")

    def long_rows(self, scope):
        """A matrix times a vector, a loop over all pairs, or a sliding window."""
        type = self.type()
        self.planes = "rows"
        with self.each(scope, self.pick([("n",)] * 4 + [("n", "2")])) as (inner, i, *_):

            def operands(p):
                places = [{"m": p}, self.pick([{"n": i}, {"n": i, "m": p}])]
                places[0] = {"n + m": f"{i} + {p}"} if self.chance(0.25) else places[0]
                return [self.read(type, **place) for place in places[self.chance(0.2) :]]

            self.accumulate(inner, type, self.turns("m"), operands)

    def filter(self, scope):
        """Its width comes from a size or a scalar, and its edges are left out or clamped."""
        type, shape = self.type(), self.pick([("m",), ("n", "m")])
        width = self.pick(["k", "k", "k", "t % 6", "2 * (s % 3) + 1", "5"])
        form = self.pick(["{} + {}", "{} + {}", "clip({} + {} - 2, 0, m - 1)", "({} - {}) % m"])
        last = f"m - ({width}) + {1 + self.chance(self.risk)}" if form == "{} + {}" else "m"
        source, self.planes = self.parameter(shape, type), self.pick(["tiles", "products"])
        axes = [*shape[:-1], f"min({last}, m)" if "k" not in width else last]
        with self.each(scope, shape, axes=axes) as (inner, *names):

            def operands(p):
                tap = self.read(type, k=p if width == "k" else f"{p} % k")
                return [(source.at([*names[:-1], form.format(names[-1], p)]), type), tap]

            self.accumulate(inner, type, width, operands)

    def lattice(self, scope):
        """Neighbours whose offsets are in a table."""
        self.declarations["SHIFT"] = "const SHIFT = [0, 1, -1, 2, -2]"
        source = self.parameter(["n", "m"])
        form = self.pick(["({} + SHIFT[{}]) % {}", "clip({} - SHIFT[{}], 0, {} - 1)"])
        with self.each(scope, ("n", "m")) as (inner, i, j):

            def operands(p):
                places = [form.format(i, p, "n"), form.format(j, f"4 - {p}", "m")]
                return [(source.at(places), source.type)]

            self.accumulate(inner, source.type, self.pick(["5", "3", "4, -1, -2"]), operands)

    def window(self, scope):
        """A stretch of a row that starts where the data says, so its checks stay."""
        source, columns = self.parameter(["m"]), self.subscripts("columns", "n")
        with self.each(scope, ("n",)) as (inner, i):
            first = self.define(inner, "i64", f"int({columns.at([i])}) // 2", variable=False)

            def operands(p):
                place = self.pick([f"{first} + {p}", f"m - 1 - {first} - {p}"])
                return [(source.at([place]), source.type), self.read(source.type, m=place)]

            length = self.pick(["m // 2", "(m + 1) // 2", "m // 2 + 1", "min(k, m // 2)"])
            self.accumulate(inner, source.type, length, operands)

    def merge(self, scope):
        """A `while` loop that walks along two rows at once, forwards or backwards."""
        type, starts = self.type(), self.subscripts("starts", "n + 1")
        with self.each(scope, ("n",)) as (inner, i):
            other = self.pick([i, self.subscripts("columns", "n").at([i]) + " % (n + 1) // 2"])
            total = self.define(inner, type, self.literal(type))
            tests, moves, reads = [], [], []
            for row in (i, self.define(inner, "i64", f"int({other})", variable=False)):
                counter, width = self.name("a"), self.pick(["i32", "i32", "i64"])
                first, stop = (f"{width}({starts.at([at])})" for at in (row, f"{row} + 1"))
                size = self.pick(["l", "l", "l", "m"])
                first, stop = (first, stop) if size == "l" else (f"{width}({row} % 3)", "m")
                rises = not self.chance(0.3)
                if rises:
                    forms = [f"{counter} < {stop}"] * 3 + [f"{counter} + 1 < {stop}"]
                    forms += [f"{stop} > {counter}", f"{counter} <= {stop} - 1"]
                else:
                    forms = [f"{counter} >= {first}", f"{counter} - 1 >= {first}"]
                    forms += [f"{first} < {counter}"]
                self.emit(f"{counter} = {first if rises else f'{width}({stop} - 1)'}")
                tests.append(self.pick(forms))
                moves.append(f"{counter} {'+=' if rises else '-='} {self.pick([1, 1, 1, 2])}")
                at = counter + self.pick([""] * 8 + [" + 1", " - 1"])
                reads.append((self.parameter([size], type).at([at]), type))
            if self.chance(0.2):  # a read in the condition, before or after its counter's test
                tests.insert(self.pick([0, 1, 2, 2]), f"{reads[0][0]} != {self.literal(type)}")
            with self.block(f"while {' and '.join(tests)}"):
                update = f"{total} {self.operator(type)} {self.mixed(type, reads)}"
                self.emit(update)
                if self.chance(0.2):
                    self.emit(self.pick(moves))
                else:
                    with self.block(f"if {self.mixed('bool', reads)}"):
                        self.emit(moves[0])
                    with self.block("else"):
                        self.emit(moves[1])
                if self.chance(0.3):  # a read after the counters have moved
                    self.guarded(tests * self.chance(0.8), update)
            self.define(inner, "i64", f"int({counter})", variable=False)

    def lookup(self, scope):
        """A loop whose subscripts are converted from floats, which may be negative or huge."""
        type, self.planes = self.type(), "rows"
        table = self.parameter(["m"], type)
        with self.each(scope, ("n",)) as (inner, i):

            def found(p):
                real, at = self.pick(["f32", "f32", "f64"]), self.name("a")
                value = self.mixed(real, [self.read(real, m=p), self.read(real, n=i)])
                value = f"{value} * {self.pick(['3', '3', f'{real}(r)', '1e9'])}"
                sign, form = self.pick(
                    [
                        ("abs", "({0}[{1}] if {1} < m else {2})"),
                        ("abs", "({0}[{1} + 1] if {1} < m - 1 else {0}[0])"),
                        ("floor", "({0}[{1}] if {1} >= 0 and {1} < m else {2})"),
                        ("floor", "{0}[{1} % m]"),
                        ("", "{0}[clip({1} + 1, 0, m - 1)]"),
                    ]
                )
                self.emit(f"{at} = int({sign}({value}))")
                element = form.format(table.name, at, f"{type}({self.literal(type)})")
                return [(element, type), *[(at, "i64")] * self.chance(0.4)]

            def operands(p):
                return [part for _ in range(self.pick([1, 1, 2])) for part in found(p)]

            self.accumulate(inner, type, self.turns("m"), operands)

    def deposit(self, scope):
        """Particles add small whole numbers to the cells around them, which others share."""
        type, grid = self.pick(["f32", "f32", "f64"]), self.name("w")
        self.emit(f"{grid} = zeros((n * m + 3, 2), {type})")  # too large for a copy in each group
        with self.each(scope, ("n", "m")) as (inner, i, j):
            position = self.mixed("f32", [self.read("f32", n=i, m=j)])
            cell = self.pick([f"int({position} * 3)", f"int(({i} * m + {j}) / 2.5)", f"{j} // 3"])
            cell = self.define(inner, "i64", f"{cell} % (n * m)", variable=False)
            p, turns = self.name("p"), self.pick(["3", "1", f"{j} % 4"])
            with self.block(f"for {p} in range({turns})"):
                value = f"{type}({self.expression(inner, 'i32', 1)} & 3)"
                place = f"{grid}[{cell} + {p}{self.pick(['', ', 0', f', {j} % 2'])}]"
                self.guarded([self.condition(inner, 0)] * self.chance(0.3), f"{place} += {value}")
        totals = self.parameter(["n", "m"], type, written=True).name
        for half in "01":
            self.emit(f"{totals}[...] += reshape({grid}[: n * m, {half}], (n, m))")

    def neighbours(self, scope):
        """Each iteration has a row of subscripts, and costly work to do on what they pick."""
        type, self.planes = self.pick(["f32", "f32", "f64"]), "rows"
        lists, points = self.parameter(["n", "m"], "i32"), self.parameter(["n", "3"], type)
        with self.each(scope, ("n",)) as (inner, i):

            def operands(p):
                gap, other = self.name("w"), lists.at([i, p]) + self.pick([" % n"] * 4 + [""])
                self.emit(f"{gap} = {points.at([i])} - {points.at([other])}")
                parts = [(f"sqrt(sum({gap} * {gap}))", type), self.read(type, n=i, m=p)]
                return parts[: self.pick([1, 2])]

            self.accumulate(inner, type, self.turns("m"), operands)

    def sweep(self, scope):
        """Each iteration walks along a line of its own, where turns meet at the same elements."""
        order, type = self.pick([1, -1, -1]), self.type()
        self.planes = "rows"
        line = self.parameter(["n", "m"][::order], type, written=True)
        with self.each(scope, ("n",)) as (_, i):
            p = self.name("p")
            places = [line.at([i, at][::order]) for at in (p, p, f"{p} + 1", f"{p} + 1", "0")]
            with self.block(f"for {p} in range(m - 1)"):
                reads = self.chance(0.5)
                source = self.pick([{"m": p}, *[{"n + m": f"{i} + {p}"}] * 2])
                for _ in range(self.pick([1, 2, 2, 3])):
                    parts = [self.read(type, **source), *[(self.pick(places), type)] * reads]
                    self.emit(f"{self.pick(places)} = {self.mixed(type, [*parts, (i, 'i64')])}")

    def short_rows(self, scope):
        """Loads and stores at constant places of a short row, in any order."""
        type, length = self.type(), self.pick([2, 3, 4, 4, 4, 6, 8])
        rows = self.parameter(["n", str(length)], type, written=True)
        source, columns = self.parameter(["m", str(length)], type), self.subscripts("columns", "n")
        with self.each(scope, ("n",)) as (inner, i):
            row = self.pick([columns.at([i]), f"{i} % m"])
            row = self.define(inner, "i64", f"int({row})", variable=False)
            order = sorted(range(length), key=lambda _: self.choices.below(4))
            for k in order[self.chance(0.2) :] + order[: self.pick([0, 0, 1])]:
                parts = [(source.at([row, str(k)]), type)]
                parts += [(rows.at([i, str(self.pick(order))]), type)] * self.chance(0.3)
                tests = [self.condition(inner, 0)] if self.chance(0.05) else []
                self.guarded(tests, f"{rows.at([i, str(k)])} = {self.mixed(type, parts)}")
                if self.chance(0.2):
                    self.aside(inner)

    def bodies(self, scope):
        """Updates the fields of a struct that has no padding."""
        type, fields = self.type(), "abcd"[: self.pick([2, 3, 4, 4])]
        struct = self.name("Body")
        self.declarations[struct] = f"struct {struct}:" + "".join(
            f"\n    {field}: {type}" for field in fields
        )
        own, others = self.parameter(["n"], struct, written=True), self.parameter(["m"], struct)
        with self.each(scope, ("n",)) as (inner, i):

            def operands(p):
                return [(f"{others.at([p])}.{field}", type) for field in fields]

            if self.chance(0.5):
                self.accumulate(inner, type, "m", operands)
            for _ in range(self.pick([2, 3, 4])):
                place, other = (f"{own.at([i])}.{self.pick(fields)}" for _ in range(2))
                value = self.mixed(type, [(other, type), self.pick(operands(f"{i} % m"))])
                tests = [self.condition(inner, 0)] if self.chance(0.15) else []
                self.guarded(tests, f"{place} {self.operator(type)} {value}")

    def wide_stencil(self, scope):
        source, reach = self.parameter(["n", "m"]), self.pick([2, 3, 4])
        target, self.planes = self.parameter(["n", "m"], source.type, written=True), "boxes"
        i, j = self.name("j"), self.name("j")
        steps = [-reach, reach, *(self.pick(range(-reach, reach + 1)) for _ in range(2))]
        places = [[f"{i} + {step}", j] for step in steps]
        places += [[i, f"{j} + {step}"] for step in steps[: self.pick([0, 2, 3])]]
        value = self.mixed(source.type, [(source.at(place), source.type) for place in places])
        axes = ", ".join(f"range({reach}, {size} - {reach})" for size in "nm")
        with self.block(f"for {i}, {j} in parallel({axes})"):
            self.emit(f"{target.at([i, j])} = {value}")

    def volume_stencil(self, scope):
        """A wide stencil on three axes, as a loop or as slices, with another reach along each."""
        shape, type, self.planes = ("n", "m", "d"), self.type(), "volumes"
        source, target = self.parameter(shape, type), self.parameter(shape, type, written=True)
        reaches = [self.pick([2, 2, 3, 4, 1, 0]) for _ in shape]
        offsets = [(0, 0, 0)]
        for axis, reach in enumerate(reaches):
            steps = {-reach, reach, self.pick(range(-reach, reach + 1))}
            offsets += [tuple(step * (k == axis) for k in range(3)) for step in sorted(steps)]
        offsets += [tuple(self.pick([-r, r]) for r in reaches)] * self.chance(0.2)
        names = [self.name("j") for _ in shape] if self.chance(0.4) else None

        def at(array, offset=(0, 0, 0)):
            if names:
                return array.at([f"{j} + {step}" for j, step in zip(names, offset, strict=True)])
            ends = zip(reaches, offset, strict=True)
            return array.at([f"{r + step}:{step - r or ''}" for r, step in ends])

        reads = [at(source, offset) for offset in dict.fromkeys(offsets)]
        reads += [at(self.pick([target, self.parameter(shape, type)]))] * self.chance(0.4)
        line = f"{at(target)} = {self.mixed(type, [(read, type) for read in reads])}"
        if not names:
            return self.emit(line)
        axes = (f"range({r}, {size} - {r})" for r, size in zip(reaches, shape, strict=True))
        with self.block(f"for {', '.join(names)} in parallel({', '.join(axes)})"):
            self.emit(line)

    def integrate(self, scope):
        """A name that starts as a view of a short row, and is rebound at each step."""
        type, length = self.type(), self.pick(["2", "3", "4", "k"])
        type = "f64" if type == self.widened else type
        rows = self.parameter(["n", length], type, written=True)
        with self.each(scope, ("n",)) as (inner, i):
            state, row = Array(self.name("w"), type, (length,)), rows.at([i])
            self.emit(f"{state.name} = {row}{self.pick(['', '', '[::-1]'])}")
            inner.arrays.append(state)

            def step(inner):
                self.emit(f"{state.name} = {self.fresh(inner, (length,), type, state.name)}")
                if self.chance(0.15):
                    self.emit(f"{rows.at([i, '0'])} = {self.expression(inner, type, 0)}")

            self.around(inner, step)
            self.emit(f"{row} {self.operator(type)} {state.name}{self.pick(['', '[::-1]'])}")
            if self.chance(0.2):
                self.digest(inner, state)
            inner.arrays.remove(state)

    def normalise(self, scope):
        """Reductions along rows, each followed by a broadcast of its result."""
        type, shape = (
            self.ordered_type(),
            self.pick([("n", "m")] * 3 + [("n", "k"), ("n", "2", "m")]),
        )
        type = "f64" if type == self.widened else type
        target = self.parameter(shape, type, written=True)
        value = self.pick([self.parameter(shape, type), target]).name
        for _ in range(self.pick([1, 1, 2])):
            kept, new = self.name("w"), self.name("w")
            options = f", axis={len(shape) - 1}, keepdims=True"
            self.emit(f"{kept} = {self.reduced(scope, type, value, shape[-1:], options)}")
            parts = [(value + self.pick(["", "", "", "[..., ::-1]", "[::-1]"]), type), (kept, type)]
            if shape == ("n", "m") and self.chance(0.3):
                parts.append((self.whole(scope, shape, type, WHOLE, 1), type))
            self.emit(f"{new} = {self.mixed(type, parts)}")
            value = new
        self.emit(f"{target.name}[...] {self.operator(type)} {value}")

    def distances(self, scope):
        """A table of all pairs, each of which is a reduction."""
        type, self.planes = self.ordered_type(), "products"
        type = "f64" if type == self.widened else type
        rows, columns = (self.parameter([size, "k"], type).name for size in "nm")
        value = self.mixed(type, [(f"{rows}[:, None]", type), (f"{columns}[None]", type)])
        value = self.reduced(scope, type, value, ["k"], ", axis=2")
        self.emit(f"{self.parameter('nm', type, written=True).name}[...] = {value}")

    def nearest(self, scope):
        """A reduction over all pairs, whose terms may be short reductions themselves."""
        type, short = self.ordered_type(), self.pick([[], ["k"], ["k"], ["3"]])
        type = "f64" if type == self.widened else type
        points, centres = (self.parameter([size, *short], type).name for size in "nm")
        value = self.mixed(type, [(f"{points}[:, None]", type), (f"{centres}[None]", type)])
        if short:
            value = self.reduced(scope, type, value, short, ", axis=2")
        value = self.reduced(scope, type, value, ["m"], ", axis=1")
        self.emit(f"{self.parameter(['n'], type, written=True).name}[:] = {value}")
