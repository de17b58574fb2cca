"""Makes random programs that are well typed and free of races, so that they have one answer.

Each program draws a few types and a style, and then statements, with a chance for every part of
the language that has the same bits everywhere. That leaves out `print` and `math="fast"`. Most keep
to results whose bits the manual specifies, so that the oracle can give them.
"""

import re
from dataclasses import dataclass

from .idioms import Idioms
from .scope import COMPLEX, FLOATS, INTEGERS, Array, Scope, Seeded

__all__ = ["Program", "Seeded", "generate"]

SCALARS = {"s": "i64", "t": "i32", "r": "f32"}
MATH = ["ieee"] * 7 + ["reproducible"]


@dataclass(frozen=True)
class Program:
    """Its kernel `run` takes `arrays` and then `scalars`. It may have a uniform, `level`."""

    source: str
    options: dict  # of `gk.compile`
    arrays: tuple  # a name, a type and a shape for each
    read_only: frozenset  # the names of those that are not `mut`
    scalars: dict  # name to type
    region_rank: int  # 0 if it takes no region
    straight: bool  # no branch or loop surrounds its parallel work or stands in an iteration
    scatters_floats: bool  # whose sum depends on whether the compiler proves that none collide
    planes: str = ""  # the kind of sizes that its schedules need: a key of `calls.PLANES_FOR`


class _Generator(Idioms):
    def __init__(self, choices, idiom):
        super().__init__(choices)
        self.wanted_idiom = idiom
        self.precision = self.pick(["single", "single", "double", "mixed"])
        self.math = self.pick(MATH)
        # Whether it may use what only the interpreter knows the bits of, such as a scan's order.
        self.unspecified = self.chance(0.25 if self.math == "reproducible" else 0.02)
        self.scatters_floats = False
        self.triples = None  # the type of the elements of `f`, whose rows have three
        # The type that arrays hold narrower than expressions do.
        self.widened = "real" if self.precision == "mixed" else None
        self.risk = self.pick(
            [0, 0, 0, 0, 0, 0.04, 0.15]
        )  # of a subscript that may be out of bounds
        self.simple = not self.chance(0.6)  # straight code, which is what schedules pack and merge
        self.everyday = self.chance(0.5) or bool(idiom)  # it is built around an idiom
        self.added, self.planes = [], ""  # the parameters and the sizes that idioms ask for
        # One parallel loop, so that it takes a region.
        self.single = not self.everyday and self.chance(0.15)
        self.palette = [self.pick(FLOATS), self.pick(INTEGERS)] * 2
        self.palette += [self.pick([*FLOATS, *INTEGERS, *COMPLEX, "bool", "bool"])]
        self.helpers, self.fields, self.rank = [], [], 0
        if self.chance(0.25):
            self.declare_struct()

    def declare_struct(self):
        a, b, c = self.type(), self.type(), self.type()
        members = [(f"f: {a}", "{}", [(".f", a)])]
        members += [(f"v: {b}[2]", "[{}, {}]", [(".v[0]", b), (".v[1]", b)])] * self.chance(0.4)
        if self.chance(0.3) and c != self.widened:
            self.declarations["Box"] = "struct Box[T]:\n    item: T\n    spare: u8 = 7"
            members.append((f"box: Box[{c}]", "Box({})", [(".box.item", c)]))
        else:
            members.append((f"g: {c}", "g={}", [(".g", c)]))
        with self.declaring("S", "struct S"):
            for declaration, _, fields in members:
                self.emit(declaration)
                self.fields += fields
        self.constructor = f"S({', '.join(argument for _, argument, _ in members)})"

    def parameters(self, scope):
        plane = self.type()
        inputs = [("c", self.pick(INTEGERS), ("k",)), ("b", self.type(), ("n",))]
        inputs += [("a", self.type(), ("n", "m"))]
        outputs = [("h", self.pick(INTEGERS), ("k",)), ("z", self.type(), ("m",))]
        outputs += [("y", self.type(), ("n",)), ("v", plane, ("n", "m"))]
        outputs = [output for output in outputs if self.chance(0.5)] + [("u", plane, ("n", "m"))]
        if self.chance(0.12):
            outputs.append(("o", self.type(), self.pick([("n", "3", "m"), ("n", "m", "2")])))
        scope.add(*(Array(*output, rebindable=True) for output in outputs))
        scope.arrays += (Array(*input) for input in inputs)
        scalars = dict(SCALARS)
        if self.fields:
            outputs.append(("p", "S", self.pick([("n",), ("m",), ("n", "m")])))
            scope.add(*self.fields_of("p", outputs[-1][2]))
            scalars["q"] = "S"
            scope.records.append("q")
            scope.values |= {f"q{path}": type for path, type in self.fields}
        if self.chance(0.15):
            self.triples, scope.triple = self.ordered_type(), ""
            outputs.append(("f", self.triples, ("n", "3")))
        listed = [
            f"{name}: {'mut ' * (k >= len(inputs))}{type}[{', '.join(shape)}]"
            for k, (name, type, shape) in enumerate(inputs + outputs)
        ]
        if scope.triple is not None and self.chance(0.6):
            self.declarations["vec3"] = f"const vec3 = {self.triples}[3]"
            listed[-1] = "f: mut vec3[n]"
        return inputs + outputs, scalars, listed

    def results(self, scope):
        """Returns recent values and temporaries from the kernel, so that few are dead code."""
        results = [(n, type) for n, type in scope.values.items() if re.match(r"[xp]\d", n)][-4:]
        made = [a for a in scope.free if a.name.startswith("w") and not a.record]
        rebound = [a for a in scope.free if a.name in self.rebound]
        for array in dict.fromkeys(made[-2:] + rebound):
            uses = len(re.findall(rf"\b{array.name}\b", "\n".join(self.lines)))
            if self.single or (uses > 1 and array not in rebound and not self.chance(0.3)):
                continue
            if self.chance(0.3):
                value = self.reduced(scope, array.type, array.name, array.shape)
                results.append((self.define(scope, array.type, value), array.type))
            else:
                results.append((array.name, f"{array.type}[{', '.join(array.shape)}]"))
        return results + [(name, "S") for name in scope.records[1:][-1:]]

    def program(self):
        while len(self.helpers) < 2 and self.chance(0.1 if self.simple else 0.3):
            self.choices.part(self.helper)
        scope = Scope({**SCALARS, "k": "i64", "m": "i64", "n": "i64"})
        if self.chance(0.15):
            type = scope.values["level"] = self.type()
            self.declarations["level"] = f"uniform level: {type} = {self.literal(type)}"
        arrays, scalars, listed = self.parameters(scope)
        self.indent = 1
        if self.everyday:
            self.statements(scope, 0.1, 0)
            self.idiom(scope, self.wanted_idiom)
        elif self.single:
            self.let(scope)
            self.pick([self.nest] * 3 + [self.group, self.stencil] * 2 + [self.by_rows])(scope)
        else:
            self.statements(scope, 0.45, 0)
            last = [self.nest] * 3 + [self.array_statement] * 3 + [self.group] * 2 + [self.stencil]
            self.pick(last + [self.by_rows] * 3 * (not self.simple))(scope)
        if self.chance(0.2):
            self.pick([self.store, self.let])(scope)
        returns = ""
        if results := self.results(scope):
            self.emit(f"return {', '.join(name for name, _ in results)}")
            returns = f" -> ({', '.join(type for _, type in results)})"
        for array, written in self.added:
            arrays.append((array.name, array.type, array.shape))
            listed.append(f"{array.name}: {'mut ' * written}{array.type}[{', '.join(array.shape)}]")
        listed += (f"{name}: {type}" for name, type in scalars.items())
        kernel = "\n".join([f"kernel run({', '.join(listed)}){returns}:", *self.lines])
        options = {"precision": self.precision, "math": self.math}
        options["checks"] = bool(self.risk) or not self.chance(0.1)
        options["contract"] = self.chance(0.05)
        source = "\n\n".join([*self.declarations.values(), kernel]) + "\n"
        straight = not re.search(r"^ +(if|while|for \w+ in range)\b", source, re.MULTILINE)
        rank = self.rank * self.single
        facts = (rank, straight, self.scatters_floats, self.planes)
        read_only = frozenset(each.split(":")[0] for each in listed if ": mut " not in each)
        return Program(source, options, tuple(arrays), read_only, scalars, *facts)


def generate(choices, idiom=None):
    """`idiom` may name the method of `Idioms` that the program is built around."""
    return _Generator(choices, idiom).program()
