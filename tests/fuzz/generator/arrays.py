"""Whole-array expressions and statements."""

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
        array = self.recent([a for a in scope.arrays if a.shape == shape])
        cuts = [self.pick(slices) for _ in shape]
        text, sizes = array.name, ", ".join(shape)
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

    def reduced(self, type, value, options=""):
        """A reduction of an array of this type, converted back to it."""
        if type == "bool":
            names = ["any", "all", "count_nonzero"]
        elif kind(type) == "complex":
            names = ["sum"]
        else:
            names = ["sum", "sum", "sum", "max", "min", "argmax", "argmin", "count_nonzero"]
            names += ["prod", "last"] if type in INTEGERS else ["mean", "var", "chain"]
        name = self.pick(names)
        if name == "last":
            self.declarations["last"] = LAST
            return f"reduce(last, {value}{options})"
        if name == "chain":
            self.declarations["Line"] = LINE
            return f"{type}(reduce(chain, Line(0.99, f32({value})){options}).start)"
        return f"{type}({name}({value}{options}))"

    def scanned(self, type, value, axis):
        forms = [
            f"{type}(cumulative_sum({value}, axis={axis}))",
            f"scan(max, {value}, axis={axis})",
        ]
        forms += [f"scan(add, {value}, axis={axis}, exclusive=True)"]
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
            self.define(scope, type, self.reduced(type, value(self.pick(SLICES[:3]))))

        def along():
            if len(shape) == 1:
                return total()
            rest = shape[:axis] + shape[axis + 1 :]
            self.new_array(scope, type, rest, self.reduced(type, value(), f", axis={axis}"))

        def centre():
            kept = self.reduced(type, value(depth=1), f", axis={axis}, keepdims=True")
            self.emit(f"{target.name}[...] = {self.operation(type, value, lambda: kept)}")

        def product():
            rows = [a for a in scope.arrays if a.shape == shape[-1:]]
            if len(shape) != 2 or not rows or type == "bool":
                return along()
            row = self.whole(scope, shape[-1:], type, WHOLE, 1)
            form = self.pick(["{} @ {}", "vecdot({}, {})"])
            self.new_array(scope, type, shape[:1], f"{type}({form.format(value(depth=0), row)})")

        def scan():
            if not is_ordered(type) or not self.chance(0.5):
                return temporary()
            self.new_array(scope, type, shape, self.scanned(type, value(depth=1), axis))

        def rebind():
            if target.depth is None or type == self.widened:
                return store()
            self.rebound.add(target.name)
            self.emit(f"{target.name} = copy({value(SLICES[1])})")

        def view():
            """It takes the array's place, so that no two names share memory."""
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

        kinds = [
            store,
            store,
            store,
            stale,
            stale,
            temporary,
            temporary,
            total,
            total,
            along,
            along,
        ]
        self.pick([*kinds, centre, product, scan, rebind, view, window])()

    def new_array(self, scope, type, shape, value):
        array = Array(self.name("w"), "f64" if type == self.widened else type, shape, scope.depth)
        # Without `copy`, a name or a slice would be a view.
        self.emit(f"{array.name} = copy({array.type}({value}))")
        scope.add(array)

    def fields_of(self, name, shape):
        def view(path):
            return name + path.replace("[", "[..., ")

        return [Array(view(path), type, shape, None, name, path) for path, type in self.fields]

    def local_array(self, scope):
        shape, type = self.pick(SHAPES[scope.level]), self.type()
        sizes = f"({', '.join(shape)},)"
        if self.fields and self.chance(0.3):
            name = self.name("w")
            self.emit(f"{name} = zeros({sizes}, S)")
            return scope.add(*self.fields_of(name, shape))
        for _ in range(self.pick([1, 1, 2])):
            array = Array(self.name("w"), type, shape, scope.depth)
            self.emit(f"{array.name} = full({sizes}, {self.expression(scope, type, 0)}, {type})")
            scope.add(array)

    def swap(self, scope):
        named = [array for array in scope.free if array.depth is not None]
        pairs = [
            (a.name, b.name)
            for a in named
            for b in named
            if a != b and (a.type, a.shape) == (b.type, b.shape)
            # In a parallel loop, a name cannot outlive the array behind it.
            if scope.level == "kernel" or a.depth == b.depth in (scope.top, scope.depth)
        ]
        if pairs:
            a, b = self.pick(pairs)
            self.rebound |= {a, b} if "w" in a + b else set()
            self.emit(f"{a}, {b} = {b}, {a}")
