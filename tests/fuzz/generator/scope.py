"""What the generator knows at a point of a program, and where its choices come from."""

import random
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

INTEGERS = ["i32", "i64", "i32", "i64", "i32", "u32", "u8", "i8", "i16", "u16", "u64"]
FLOATS = ["f32", "f32", "f32", "real", "real", "f64", "f16", "f16"]
COMPLEX = ["c64", "c128"]


def kind(type):
    if type in FLOATS:
        return "float"
    return "int" if type in INTEGERS else "complex" if type in COMPLEX else "bool"


def is_ordered(type):
    return kind(type) in ("int", "float")


class Seeded:
    """Choices from a seed. Hypothesis can stand in for it: a lower choice is a simpler program."""

    def __init__(self, seed):
        self.below = random.Random(seed).randrange

    def part(self, make):
        """Groups the choices that `make` draws, so that a shrinker can drop them together."""
        return make()


@dataclass(frozen=True)
class Array:
    """Each field of an array of structs is an array of its own, since races are between scalars."""

    name: str
    type: str
    shape: tuple
    rebindable: bool = False
    record: str = ""  # the array of structs
    path: str = ""  # from one of its elements

    def at(self, places):
        return f"{self.record or self.name}[{', '.join(places)}]{self.path}"


@dataclass
class Scope:
    """What a statement may use."""

    values: dict = field(default_factory=dict)  # name to type
    indices: dict = field(default_factory=dict)  # name to the size that it stays below
    variables: dict = field(default_factory=dict)  # the values that may be assigned
    records: list = field(default_factory=list)  # values of the program's struct
    arrays: list = field(default_factory=list)  # to read anywhere
    free: list = field(default_factory=list)  # to write anywhere
    owned: dict = field(default_factory=dict)  # element to type, to read and write
    updates: list = field(default_factory=list)  # functions that write a fold or a scatter
    untyped: list = field(default_factory=list)  # variables that hold untyped floats
    rows: list = field(default_factory=list)  # an iteration's own, with their types and shapes
    triple: str | None = None  # the row of `f` that may be written, or "" for any
    spanned: tuple = ()  # the sizes that the enclosing parallel loops run over
    loops: int = 0  # how many of those loops there are
    jumps: tuple = ()
    level: str = "kernel"  # or group, iteration, helper
    depth: int = 0

    def inner(self, **changes):
        copies = {k: v.copy() for k, v in vars(self).items() if isinstance(v, dict | list)}
        return replace(self, **{**copies, "depth": self.depth + 1, **changes})

    def add(self, *arrays):
        self.arrays += arrays
        self.free += arrays


class Writer:
    def __init__(self, choices):
        self.choices = choices
        self.lines, self.indent, self.count, self.declarations = [], 0, 0, {}
        self.unread = []  # variables that may be dead code so far
        self.rebound = set()  # names of arrays, whose later writes the caller may not see

    def pick(self, options):
        return options[self.choices.below(len(options))]

    def chance(self, share):
        return share > 0 and self.choices.below(100) >= 100 - 100 * share

    def recent(self, options):
        """Favours the latest, so that values are used and producers meet consumers."""
        return self.pick(options[-3:] if self.chance(0.5) else options)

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

    def guarded(self, tests, line):
        if not tests:
            return self.emit(line)
        with self.block(f"if {' and '.join(tests)}"):
            self.emit(line)

    @contextmanager
    def declaring(self, name, head):
        """Sets the present lines aside while another top-level declaration is written."""
        outer = self.lines, self.indent
        self.lines, self.indent = [], 0
        with self.block(head):
            yield
        self.declarations[name] = "\n".join(self.lines)
        self.lines, self.indent = outer
