"""Parallel loops.

A loop first picks the arrays that it writes. It touches those only at its own element or row, or
only by one kind of scatter, and may read the others anywhere. So it has no race.
"""

from contextlib import contextmanager

from .arrays import LAST, LINE, WHOLE
from .bindings import Bindings
from .expressions import convert
from .scope import INTEGERS, Array, Scope, is_ordered, kind

_EXTREMES = ["{0} = min({0}, {1})", "{0} = max({0}, {1})"]
_BITS = ["{0} ^= {1}", "{0} |= {1}", "{0} &= {1}"]
_SUMS = ["{0} += {1}", "{0} += {1}", "{0} -= {1}", "{0} = {0} + {1}"]
_FOLDS = {
    "int": [*_SUMS, *_EXTREMES, *_BITS, "{0} *= {1}", "{0} = last({0}, {1})"],
    "float": [*_SUMS, *_SUMS, *_EXTREMES, "{0} *= {1}"],
    "complex": _SUMS,
    "bool": _BITS,
}


class Loops(Bindings):
    def reduction(self, scope, inner, after):
        """Starts a reduction that `inner` may feed, and has `after` hold its result."""
        name, type = self.name("x"), self.type()
        form, start, binned = self.pick(_FOLDS[kind(type)]), self.expression(scope, type, 0), False
        if self.chance(0.1):
            self.declarations["Line"] = LINE
            self.emit(f"{name} = Line(1.0, 0.5)")
            type, after[f"{name}.start"] = "f32", "f32"
            form = "{0} = chain({0}, Line(0.99, {1}))"
        elif "last" not in form and "+ {" not in form and self.chance(0.12):
            self.emit(f"{name}: {type}[3] = [{start}, {self.literal(type)}, {start}]")
            after |= {f"{name}[{k}]": type for k in range(3)}
            binned = True
        else:
            self.emit(f"{name}: {type} = {start}")
            after[name] = type
        if "last" in form:
            self.declarations["last"] = LAST

        def write(scope):
            place = f"{name}[{self.term(scope)} % 3]" if binned else name
            self.emit(form.format(place, self.output(scope, type, 4)))

        inner.updates.append(write)

    def scatter(self, inner, array, *, counts=False):
        """With `counts`, the array holds small whole numbers, which add exactly in any order."""
        forms = [*_EXTREMES, "atomic_max({0}, {1})", "atomic_min({0}, {1})"]
        sums = [*_SUMS, *_SUMS, "atomic_add({0}, {1})"]
        if array.type in INTEGERS or (self.math == "reproducible" and self.unspecified):
            forms += sums
        form = self.pick(_SUMS if counts else forms + _BITS * (array.type in INTEGERS))
        self.scatters_floats |= form in sums and array.type not in INTEGERS and not counts

        def write(scope):
            tests = []
            place = self.element(scope, array, tests, 1)
            value = self.expression(scope, "i32" if counts else array.type, 1)
            value = f"{array.type}({value} & 3)" if counts else value
            self.guarded(tests, form.format(place, value))

        inner.arrays.remove(array)
        inner.updates.append(write)

    def counts(self, scope, inner):
        """A float scatter."""
        array = Array(self.name("w"), self.pick(["f32", "f64"]), (self.pick(["k", "m"]),))
        self.emit(f"{array.name} = zeros({array.shape[0]}, {array.type})")
        scope.add(array)
        inner.arrays.append(array)
        self.scatter(inner, array, counts=True)

    def tickets(self, scope, inner, array, after):
        """Which iteration draws which ticket depends on timing, but the sum of all does not."""
        name = self.name("x")
        self.emit(f"{name}: i64 = 0")
        after[name] = "i64"

        def write(scope):
            tests = []
            place = self.element(scope, array, tests)
            self.guarded(tests, f"{name} += i64(atomic_add({place}, 1))")

        inner.arrays.remove(array)
        inner.updates.append(write)

    def own_atomic(self, scope):
        """No other iteration touches the element, so the old value is certain."""
        places = [(p, t) for p, t in scope.owned.items() if t in INTEGERS or t in ("f32", "f64")]
        if places and self.math != "reproducible":
            place, type = self.pick(places)
            a, b = self.expression(scope, type, 1), self.literal(type)
            forms = [f"exchange({place}, {a})", f"max({place}, {a})"]
            forms += [f"cas({place}, {b}, {a})", f"add({place}, {a})"] * (type in INTEGERS)
            self.define(scope, type, f"atomic_{self.pick(forms)}")

    def axis(self, scope, size):
        if not self.chance(0.3):
            return size
        few = f"{self.expression(scope, 'i64', 0)} % 5"
        parts = [f"range(1, {size})", f"range(1, {size} - 1)", f"range(0, {size}, 2)"]
        parts += [f"range({size} - 1, -1, -1)", f"{size} - {few}", f"range({few}, {size})"]
        return self.pick(parts)

    def share_out(self, scope, inner, shape, names, after):
        """Decides what the loop does to each array. Gives the views of the rows that it owns."""
        rows = {}
        for array in scope.free:
            rest, place = array.shape[len(shape) :], array.at(names)
            fits = array.shape[: len(shape)] == shape
            if fits and not rest and not self.chance(0.1 if array == scope.free[-1] else 0.35):
                inner.arrays.remove(array)
                inner.owned[place] = array.type
            elif fits and rest and self.chance(0.7 if inner.level == "group" else 0.3):
                inner.arrays.remove(array)
                place = f"{array.name}[{', '.join(names)}]"
                rows[Array(self.name("w"), array.type, rest, not array.record)] = place
                inner.rows.append((place, (array.type, rest)))
            elif is_ordered(array.type) and self.chance(0.15):
                if array.type in INTEGERS and self.math != "reproducible" and self.chance(0.2):
                    self.tickets(scope, inner, array, after)
                else:
                    self.scatter(inner, array)
        if scope.level != "iteration" and not self.single and self.chance(0.04):
            self.counts(scope, inner)
        return rows

    @contextmanager
    def parallel(self, scope, shape, level, hint="", *, axes=None, plain=False):
        """Opens a loop over `shape`, with its reductions, scatters and own elements.

        `axes` may give its ranges. A `plain` loop only stores to the scope's latest array.
        """
        if scope.level != "iteration" and not (self.single or plain) and self.chance(0.2):
            self.blank_array(scope, shape, self.type())  # whose filling may fuse with the loop
        inner = scope.inner(level=level, variables={}, free=[], owned={}, updates=[], rows=[])
        inner.values |= scope.owned
        inner.jumps, after, reads = ("continue",), {}, []
        inner.spanned, inner.loops = scope.spanned + shape, scope.loops + 1
        names = [self.name("j") for _ in shape]
        inner.triple = f"f[{names[0]}]" if scope.triple == "" and shape == ("n",) else None
        if plain:
            rows, target = {}, scope.free[-1]
            inner.arrays.remove(target)
            inner.owned[target.at(names)] = target.type
        else:
            rows = self.share_out(scope, inner, shape, names, after)
        if scope.updates and self.chance(0.2):
            inner.updates.append(self.pick(scope.updates))
        busy = inner.owned or rows or inner.updates
        for _ in range(0 if plain else self.pick([0, 0, 0, 0, 1, 1, 2] if busy else [1, 1, 2])):
            if self.chance(0.2):
                update, read = self.running_total(scope)
                inner.updates.append(update)
                reads.append(read)
            else:
                self.reduction(scope, inner, after)
        axes = list(zip(names, axes or [self.axis(scope, size) for size in shape], strict=True))
        order, bounds = zip(*(axes[::-1] if self.chance(0.2) else axes), strict=True)
        inner.values |= dict.fromkeys(names, "i64")
        inner.indices |= zip(names, shape, strict=True)
        with self.block(f"for {', '.join(order)} in parallel({', '.join(bounds)}{hint})"):
            for row, place in rows.items():
                self.emit(f"{row.name} = {place}")
                inner.add(row)
            yield inner
            self.read_back(inner, scope)
            if rows and not inner.owned and not inner.updates:
                self.store(inner)
            if self.chance(0.05):
                self.own_atomic(inner)
            for place, type in list(inner.owned.items())[:3]:
                self.emit(f"{place} = {self.output(inner, type, 5)}")
            for update in inner.updates:
                update(inner)
        scope.values |= after
        for read in reads:
            read()
        self.rank = len(shape)

    def nest(self, scope):
        shape = self.recent([array.shape for array in scope.free] or [("m",)])
        with self.parallel(scope, shape, "iteration") as inner:
            least = not (self.simple and (inner.owned or inner.updates))
            self.statements(inner, 0.3 if self.simple else 0.45, least)

    def by_rows(self, scope):
        """A loop whose iterations work on whole rows, often into an array made for the purpose."""
        shape = (self.pick("nnnm"),)
        if not self.single and self.chance(0.7):
            self.blank_array(scope, shape, self.type())
        with self.parallel(scope, shape, "iteration") as inner:
            self.pick([self.carry] * 4 + [self.borrow, self.triple])(inner)
            self.statements(inner, 0.25, 0)

    def group(self, scope):
        hint = self.pick(["", "", "", ", threads=32", ", threads=8"])
        shape = ("n", "3") if self.chance(0.1) else ("n",)
        with self.parallel(scope, shape, "group", hint) as inner:
            if self.chance(0.7):
                self.local_array(inner)
            self.nest(inner)
            self.statements(inner, 0.55, 0)
            for array in inner.free:
                if array.rebindable and self.chance(0.7):
                    self.define(inner, array.type, self.leaf(inner, array.type, 0))
                    self.nest(inner)
                    break

    def stencil(self, scope):
        planes = [array for array in scope.free if array.shape == ("n", "m")]
        if not planes:
            return self.nest(scope)
        target = self.recent(planes)
        source = self.recent([a for a in scope.arrays if a.shape == ("n", "m") and a != target])
        i, j, reach = self.name("j"), self.name("j"), self.pick([1, 2])
        # gk cannot tell that iterations keep apart if they read their neighbours' other fields.
        is_shared = bool(target.record) and source.record == target.record
        self.scatters_floats |= is_shared and target.type not in INTEGERS
        offsets = ["", " + 1", " - 1", " + 2", " - 2"][: 2 * reach + 1]
        places = [[i + self.pick(offsets), j + self.pick(offsets)] for _ in range(4)]
        terms = [convert(source.at(place), source.type, target.type) for place in places]
        axes = [f"range({reach}, {size} - {reach - self.chance(self.risk)})" for size in "nm"]
        inner, after = scope.inner(level="iteration", updates=[]), {}
        inner.arrays.remove(target)
        inner.values |= {i: "i64", j: "i64"}
        inner.indices |= {i: "n", j: "m"}
        if self.chance(0.4):
            self.reduction(scope, inner, after)
        terms.append(self.expression(inner, target.type, 1))
        value = (" ^ " if target.type == "bool" else " + ").join(terms)
        with self.block(f"for {i}, {j} in parallel({', '.join(axes)})"):
            self.emit(f"{target.at([i, j])} {self.operator(target.type)} {value}")
            self.update(inner)
        scope.values |= after
        self.rank = 2

    def stage(self, scope):
        """Calls a new helper or kernel on an array expression and a view."""
        planes = [array for array in scope.free if array.shape == ("n", "m")]
        if not planes or scope.depth > 1 or "d" in scope.values:
            return
        target, name, result = self.pick(planes), self.name("g"), self.type()
        source = Array("a", "f32" if self.widened else self.type(), ("n", "m"))
        inner = Scope({"n": "i64", "m": "i64", "k": "i64", "t": "i32", "d": result}, depth=1)
        inner.jumps = ("return d",)
        inner.arrays.append(source)
        inner.add(Array("u", target.type, ("n", "m")))
        params = f"a: {source.type}[n, m], u: mut T[n, m], k: int, t: i32, d: {result}"
        head = f"{self.pick(['def', 'kernel'])} {name}[T]({params}) -> {result}"
        with self.declaring(name, head):
            self.pick([self.nest, self.array_statement, self.stencil, self.jump])(inner)
            self.statements(inner, 0.3)
            self.emit(f"return {self.expression(inner, result, 1)}")
        others = scope.inner(arrays=[array for array in scope.arrays if array != target])
        value = self.whole(others, ("n", "m"), source.type, WHOLE, 1)
        cut = self.pick(["", ".T", "[::-1]", "[:, 1:]"])
        args = f"{value}{cut}, {target.name}{cut}, k, t, {self.expression(others, result, 0)}"
        self.define(scope, result, f"{name}({args})")
