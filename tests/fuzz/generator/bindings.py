"""Names that pass from one array to another, swaps, and rows as values.

No two names that may be written ever share memory once a statement here has ended.
"""

from .arrays import WHOLE, Arrays
from .scope import Array

INPUTS = ("a", "b", "c")  # nothing writes these


class Bindings(Arrays):
    def fresh(self, scope, shape, type, first=None):
        """An expression that is a new array, and no view. It reads the array `first`, if given."""

        def part():
            return self.whole(scope, shape, type, WHOLE, self.pick([0, 0, 0, 1]))

        def other():
            return self.expression(scope, type, 0) if self.chance(0.5) else part()

        if self.chance(0.1):
            return f"copy({first or part()})"
        return self.operation(type, (lambda: first) if first else part, other)

    def fresh_array(self, scope, shape, type):
        array = Array(self.name("w"), type, shape, rebindable=True)
        self.emit(f"{array.name} = {self.fresh(scope, shape, type)}")
        scope.add(array)
        return array

    def affordable_shape(self, scope):
        """The shape of an array or a row at hand, with no size that an enclosing loop runs over."""
        shapes = [shape for array in scope.arrays for shape in (array.shape, array.shape[1:])]
        shapes = [s for s in shapes if s and not set(s) & set(scope.spanned)]
        return self.pick(shapes) if shapes else None

    def digest(self, scope, array):
        """Reads an array into a variable, so that it is not dead code."""
        type = array.type
        if type == "bool" or self.chance(0.3):
            value = self.reduced(scope, type, array.name, array.shape)
        elif self.has_order(scope, array.shape):
            value = f"{type}(sum({array.name}))"
        else:
            value = f"{type}(sum({self.summable(type, array.name)}))"
        self.define(scope, type, value)

    def read_back(self, scope, outer):
        """Reads the arrays whose scope ends here. gk refuses a rebinding that nothing reads."""
        for array in [a for a in scope.free if a not in outer.free and not a.record]:
            if array.name in self.rebound or (array.rebindable and self.chance(0.3)):
                self.digest(scope, array)

    def rebindable(self, scope):
        return [a for a in scope.free if a.rebindable and a.type != self.widened]

    def rebind(self, scope, targets=None):
        targets = [a for a in targets or scope.free if a in self.rebindable(scope)]
        if not targets:
            return
        target = self.recent(targets)
        name, shape, type = target.name, target.shape, target.type
        alike = [a for a in self.rebindable(scope) if (a.type, a.shape) == (type, shape)]
        others = [a for a in alike if a != target]
        self.rebound.add(name)

        def step():
            self.emit(f"{name} = {self.fresh(scope, shape, type, name)}")

        def replace():
            self.emit(f"{name} = {self.fresh(scope, shape, type)}")

        def keep():
            """The old array lives on under another name."""
            old = Array(self.name("w"), type, shape, rebindable=True)
            self.emit(f"{old.name} = {name}")
            step()
            scope.add(old)
            self.digest(scope, old)

        def hand_over():
            """A new array is written, perhaps by a loop, and then takes the name."""
            new = self.fresh_array(scope, shape, type)
            loops = scope.level != "iteration" and not self.single
            self.pick([self.store, self.array_statement] + [self.nest] * 2 * loops)(scope)
            if new in scope.free:
                self.emit(f"{name} = {new.name}")
                scope.free.remove(new)
                scope.arrays.remove(new)

        def rotate():
            names = list(dict.fromkeys([name, self.pick(others).name, self.pick(others).name]))
            self.rebound.update(names)
            values = [*names[1:], self.fresh(scope, shape, type) if self.chance(0.3) else name]
            self.emit(f"{', '.join(names)} = {', '.join(values)}")

        self.pick([step, step, step, replace, keep, hand_over] + [rotate] * 4 * bool(others))()

    def carry(self, scope):
        """New arrays whose names are rebound in a loop or under an `if`, and read after it."""
        shape, type = self.affordable_shape(scope), self.type()
        if not shape:
            return
        type = "f64" if type == self.widened else type
        arrays = [self.fresh_array(scope, shape, type) for _ in range(self.pick([1, 1, 2, 2, 3]))]

        def change(inner):
            for _ in range(self.pick([1, 1, 2])):
                self.rebind(inner, arrays)
            self.statements(inner, 0.15, 0)
            self.read_back(inner, scope)

        self.around(scope, change)
        for array in arrays:
            self.digest(scope, array)

    def borrow(self, scope):
        """A name that is a view of an input on some paths, and a new array on others."""
        inputs = [a for a in scope.arrays if a.name in INPUTS and a.type != self.widened]
        source = self.pick(inputs) if inputs else None
        if not source or source.shape[-1] in scope.spanned:
            return
        array = Array(self.name("w"), source.type, source.shape[-1:])

        def value(scope):
            if self.chance(0.5):
                return self.fresh(scope, array.shape, array.type)
            if len(source.shape) == 1:
                return source.name + self.pick(["", "[::-1]"])
            return source.at([self.position(scope, source.shape[0])])

        self.emit(f"{array.name} = {value(scope)}")
        scope.arrays.append(array)
        self.around(scope, lambda inner: self.emit(f"{array.name} = {value(inner)}"))
        self.digest(scope, array)

    def beside(self, scope):
        """A new array that is made before a loop, which may write its operands, and read after."""
        if scope.free:
            source = self.recent(scope.free)
            type = "f64" if source.type == self.widened else source.type
            array = self.fresh_array(scope, source.shape, type)
            self.pick([self.nest, self.nest, self.loop])(scope)
            self.digest(scope, array)

    def swap(self, scope):
        """Exchanges two elements or two rows."""
        if len(scope.rows) > 1 and self.chance(0.7):
            (a, like), (b, other) = self.pick(scope.rows), self.pick(scope.rows)
            if a != b and like == other:
                return self.emit(f"{a}, {b} = {b}, {a}")
        if len(scope.owned) > 1 and self.chance(0.5):
            (a, like), (b, other) = (self.pick(list(scope.owned.items())) for _ in range(2))
            if a != b and like == other:
                return self.emit(f"{a}, {b} = {b}, {a}")
        if not scope.free:
            return
        first = self.recent(scope.free)
        second = self.pick(
            [a for a in scope.free if (a.type, a.shape) == (first.type, first.shape)]
        )
        sizes = first.shape[:1] if self.chance(0.6) and not first.record else first.shape
        a, b = (x.at([self.position(scope, size) for size in sizes]) for x in (first, second))
        self.emit(f"{a}, {b} = {b}, {a}")

    def triple(self, scope):
        """Keeps a row of `f` while it changes: a value if `f` is `vec3[n]`, or else a view."""
        if scope.triple is None:
            return
        type, name = self.triples, self.name("x")
        row, other = (scope.triple or f"f[{self.position(scope, 'n')}]" for _ in range(2))
        self.emit(f"{name}{self.pick(['', '', f': {type}[3]'])} = {row}")
        changes = [f"{row}[{self.term(scope)} % 3] = {self.expression(scope, type, 1)}"]
        changes += [f"{row} += {self.expression(scope, type, 0)}", f"{row} = {name}[::-1]"]
        changes += [f"{row}, {other} = {other}, {row}", f"{row}[0], {row}[2] = {row}[2], {row}[0]"]
        self.emit(self.pick(changes))
        self.define(scope, type, f"{type}(max({row} - {name}))")
