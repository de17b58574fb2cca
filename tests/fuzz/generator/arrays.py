"""Whole-array expressions and statements."""

import math

from .expressions import COMPARISONS, convert
from .scope import INTEGERS, Array, is_ordered, kind
from .statements import Statements

# The slices of one list select equally many elements.
SLICES = [[":"], [":", ":", "::-1"], ["1:", ":-1"], ["1:-1", "2:", ":-2"], ["::2", "::-2"]]
WHOLE = SLICES[0]
SHAPES = {
    "kernel": [("n",), ("m",), ("n", "m"), ("n", "m"), ("m", "n"), ("k",), ("n", "3", "m")],
    "group": [("m",), ("m",), ("k",), ("40",), ("64",), ("8", "12"), ("300",)],
    "iteration": [("4",), ("k",), ("2", "3")],
}

# Composing lines is not commutative, and the order of a float sum shows in its last bits.
LINE = """\
struct Line:
    slope: f32
    start: f32

@reduction(identity=Line(1.0, -0.0))
def chain(a: Line, b: Line) -> Line:
    return Line(a.slope * b.slope, a.start * b.slope + b.start)"""
LAST = """\
@reduction(identity=0)
def last[T](a: T, b: T) -> T:
    return b if b != 0 else a"""


class Arrays(Statements):
    def operand(self, scope, shape, slices):
        """An array of this shape, cut by `slices`, and its type."""
        fitting = [a for a in scope.arrays if a.shape == shape]
        taller = [a for a in scope.arrays if a.shape[1:] == shape]
        if taller and (not fitting or self.chance(0.4 if scope.loops else 0.1)):
            array = self.recent(taller)
            text = f"{array.name}[{self.position(scope, array.shape[0])}]"
        else:
            array = self.recent(fitting)
            text = array.name
        cuts, sizes = [self.pick(slices) for _ in shape], ", ".join(shape)
        if self.chance(0.25):
            axis = self.choices.below(len(shape))
            forms = [f"roll({text}, {self.pick(['1', '-2', 't'])}, axis={axis})"]
            forms += [f"flip({text}, axis={axis})"]
            forms += [f"take({text}, (arange({shape[axis]}) * 3 + t) % {shape[axis]}, axis={axis})"]
            if len(shape) == 1:
                forms += [f"{text}[arange({sizes}) // 2]"]
            elif len(shape) == 2:
                forms += [f"reshape({text}.T, ({sizes}))"]
                forms += [f"reshape({text}, ({shape[1]}, {shape[0]})).T"]
            else:
                forms += [f"reshape(permute_dims({text}, (2, 0, 1)), ({sizes}))"]
            text = self.pick(forms)
        return text + f"[{', '.join(cuts)}]" * (set(cuts) != {":"}), array.type

    def broadcast(self, scope, shape, slices):
        """An array that broadcasts to this shape, cut by `slices`, and its type."""
        axis = self.choices.below(len(shape))
        fitting = [(a.name, a.type) for a in scope.arrays if a.shape == (shape[axis],)]
        text, type = self.pick([*fitting, *fitting, (f"arange({shape[axis]})", "i64")])
        cuts = [self.pick(slices) if k == axis else "None" for k in range(len(shape))]
        return f"{text}[{', '.join(cuts)}]", type

    def whole(self, scope, shape, type, slices, depth=2):
        """An array expression, with each operand cut by one of `slices`."""

        def part(type=type):
            return self.choices.part(lambda: self.whole(scope, shape, type, slices, depth - 1))

        def other():
            if self.chance(0.2):
                return self.expression(scope, type, 0)
            if self.chance(0.2):
                return convert(*self.broadcast(scope, shape, slices), type)
            return part()

        if depth <= 0 or not self.chance(0.75):
            return convert(*self.operand(scope, shape, slices), type)
        if self.chance(0.12):
            tested = self.ordered_type()
            test = f"{part(tested)} {self.pick(COMPARISONS)} {self.expression(scope, tested, 0)}"
            return f"where({test}, {part()}, {other()})"
        if self.helpers and self.chance(0.15):
            name, params, result = self.pick(self.helpers)
            return convert(f"{name}({part(params[0])}, {part(params[1])})", result, type)
        return self.operation(type, part, other)

    def summable(self, type, value):
        """Makes floats small whole numbers, which have one sum in any order."""
        if self.unspecified or kind(type) in ("int", "bool"):
            return value
        if kind(type) == "complex":
            return f"{type}(round(clip(({value}).real * 4, -30, 30)))"
        return f"round(clip({value} * 4, -30, 30))"

    def has_order(self, scope, sizes):
        """Whether the manual gives the order of a float reduction over axes of these sizes."""
        # One thread adds up to 64 terms from left to right, and `k` is always below that.
        most = math.prod(int(n) if n.isdigit() else 64 if n == "k" else math.inf for n in sizes)
        return self.unspecified or scope.level != "iteration" or most <= 64

    def reduced(self, scope, type, value, sizes, options=""):
        """A reduction of an array of this type over axes of these sizes, converted back to it."""
        ordered = self.has_order(scope, sizes)
        if type == "bool":
            names = ["any", "all", "count_nonzero"]
        elif kind(type) == "complex":
            names = ["sum"]
        else:
            names = ["sum", "sum", "sum", "max", "min", "argmax", "argmin", "count_nonzero"]
            names += ["prod", "last"] if type in INTEGERS else ["mean"] + ["var", "chain"] * ordered
        name = self.pick(names)
        if name in ("sum", "mean") and not ordered:
            value = self.summable(type, value)
        if name == "last":
            self.declarations["last"] = LAST
            return f"reduce(last, {value}{options})"
        if name == "chain":
            self.declarations["Line"] = LINE
            return f"{type}(reduce(chain, Line(0.99, f32({value})){options}).start)"
        return f"{type}({name}({value}{options}))"

    def scanned(self, type, value, axis):
        terms = self.summable(type, value)
        forms = [
            f"{type}(cumulative_sum({terms}, axis={axis}))",
            f"scan(max, {value}, axis={axis})",
        ]
        forms += [f"scan(add, {terms}, axis={axis}, exclusive=True)"]
        return self.pick(forms)

    def array_statement(self, scope):
        if not scope.free:
            return
        target = self.recent(scope.free)
        shape, type = target.shape, target.type
        axis = self.choices.below(len(shape))

        # Reading what is about to be written is what makes fusing hard.
        reading = scope.inner(arrays=[*scope.arrays, *[target] * 2 * self.chance(0.6)])

        def value(slices=WHOLE, depth=2):
            return self.whole(reading, shape, type, slices, depth)

        def store():
            slices = self.pick(SLICES)
            place = ", ".join(self.pick(slices) for _ in shape)
            self.emit(f"{target.name}[{place}] {self.operator(type)} {value(slices)}")

        def window():
            """Computed bounds: two windows of one length."""
            start, length = self.name("x"), self.name("x")
            self.emit(f"{start} = {self.term(scope)} % ({shape[0]} + 1)")
            self.emit(f"{length} = {shape[0]} - {start}{' + 1' * self.chance(self.risk)}")
            to, source = self.pick([(f"{start}:", f":{length}"), (f":{length}", f"{start}:")])
            self.emit(f"{target.name}[{to}] {self.operator(type)} {value(depth=1)}[{source}]")

        def total():
            self.define(scope, type, self.reduced(scope, type, value(self.pick(SLICES[:3])), shape))

        def along():
            if len(shape) == 1:
                return total()
            rest = shape[:axis] + shape[axis + 1 :]
            reduced = self.reduced(scope, type, value(), [shape[axis]], f", axis={axis}")
            self.new_array(scope, type, rest, reduced)

        def centre():
            options = f", axis={axis}, keepdims=True"
            kept = self.reduced(scope, type, value(depth=1), [shape[axis]], options)
            self.emit(f"{target.name}[...] = {self.operation(type, value, lambda: kept)}")

        def product():
            rows = [a for a in scope.arrays if a.shape == shape[-1:]]
            if len(shape) != 2 or not rows or type == "bool":
                return along()
            operands = value(depth=0), self.whole(scope, shape[-1:], type, WHOLE, 1)
            if not self.has_order(scope, shape[-1:]):
                operands = (self.summable(type, operand) for operand in operands)
            form = self.pick(["{} @ {}", "vecdot({}, {})"])
            self.new_array(scope, type, shape[:1], f"{type}({form.format(*operands)})")

        def scan():
            if not is_ordered(type) or not self.chance(0.5):
                return temporary()
            self.new_array(scope, type, shape, self.scanned(type, value(depth=1), axis))

        def view():
            """Names a view, which replaces its array in the scope so that no names share memory."""
            flipped = len(shape) == 2 and self.chance(0.5)
            other = Array(self.name("w"), type, shape[::-1] if flipped else shape)
            self.emit(f"{other.name} = {target.name}{'.T' if flipped else '[::-1]'}")
            scope.arrays.append(other)
            scope.arrays.remove(target)
            scope.free[scope.free.index(target)] = other

        def temporary():
            self.new_array(scope, type, shape, value(SLICES[1]))

        def stale():
            """A temporary that is read only after its operand has changed."""
            name = self.name("w")
            self.emit(f"{name} = {self.operation(type, lambda: target.name, value)}")
            self.pick([store, lambda: self.store(scope)])()
            self.emit(f"{target.name}[...] = {self.operation(type, lambda: name, value)}")

        kinds = [store] * 3 + [stale, temporary, total, along] * 2
        self.pick([*kinds, centre, product, scan, view, window])()

    def new_array(self, scope, type, shape, value):
        array = Array(self.name("w"), "f64" if type == self.widened else type, shape, True)
        # Without `copy`, a name or a slice would be a view.
        self.emit(f"{array.name} = copy({array.type}({value}))")
        scope.add(array)

    def fields_of(self, name, shape):
        def view(path):
            return name + path.replace("[", "[..., ")

        return [Array(view(path), type, shape, False, name, path) for path, type in self.fields]

    def local_array(self, scope):
        shape, type = self.pick(SHAPES[scope.level]), self.type()
        if self.fields and self.chance(0.3):
            name = self.name("w")
            self.emit(f"{name} = zeros(({', '.join(shape)},), S)")
            return scope.add(*self.fields_of(name, shape))
        for _ in range(self.pick([1, 1, 2])):
            self.blank_array(scope, shape, type)

    def blank_array(self, scope, shape, type):
        array, sizes = Array(self.name("w"), type, shape, rebindable=True), f"({', '.join(shape)},)"
        if self.chance(0.3):
            self.emit(f"{array.name} = zeros({sizes}, {type})")
        else:
            self.emit(f"{array.name} = full({sizes}, {self.expression(scope, type, 0)}, {type})")
        scope.add(array)
