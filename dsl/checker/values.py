"""What expressions evaluate to at compile time, and the names and modules that hold such values.

A `Value` is one of these:

- a loose number, which has no type yet (see `loose.py`);
- a typed number, struct or fixed array, as the `ir.Expr` that computes it at run time;
- a `Place` or an `Array`, which emit nothing until they are read or written;
- something that exists only at compile time, such as a type, a def, a string or a tuple.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from types import EllipsisType
from typing import Any

from .. import ir, syntax
from ..errors import Diagnostic
from ..ir import build
from ..span import Source
from ..types import Fixed, Scalar, Struct, Type
from .blocks import Block, Nest
from .hints import Hint
from .loose import NUMBERS, Loose, Weak, kind_of
from .precision import DType, Soft, computed
from .refusals import Refusal

type Value = (
    Loose | ir.Expr | Place | Array  # numbers, structs and arrays
    | DType | Def | Generic | Builtin  # what can be called
    | Uniform | Record | Range | Parallel | Poison
    | str | EllipsisType | slice | tuple[Value, ...] | None  # as in Python
)  # fmt: skip
type Index = tuple[ir.Expr, ...]


class Poison:
    """The value of a name whose assignment had an error. Reading it reports nothing more."""


POISON = Poison()


@dataclass(frozen=True)
class Place:
    """A location that has not been read yet: an element, a field or a variable, such as `x[i].a`.

    `index` picks an element of a buffer, and `path` leads to a field or an item inside that
    element. The access is in bounds only if `guard` holds.
    """

    root: ir.Buffer | Local | ir.Expr
    dtype: DType
    name: str
    index: Index = ()
    path: ir.Path = ()
    guard: ir.Expr | None = None
    read_only: str | None = None  # why it cannot be written


@dataclass(frozen=True, eq=False)
class Array:
    """A shape, and a function from subscripts inside that shape to an element.

    An array with a `root` is a view: its items are places in that buffer or variable. An array with
    no root is lazy, as `a + b` is. Each item is computed where it is used, so the array is good
    only until the end of its statement. Calling `item` may emit statements.
    """

    shape: Index
    dtype: DType
    item: Callable[[Index], Value]
    name: str = ""
    root: ir.Buffer | Local | ir.Expr | None = None
    read_only: str | None = None
    fixed: bool = False  # it is a value like a struct, and has a constant shape
    copies: bool = False  # it has a root, but binding it to a name makes a copy
    spilled: bool = False  # it acts as a fixed array, but it or an operand lives in memory
    element_rank: int = 0  # how many last axes belong to the element type: 1 for `vec3[n]`
    gather: bool = False  # it was made by an integer-array index
    whole: bool = False  # it is all of its root, in order
    loose: Weak | None = None  # if its elements are loose, one like them; `dtype` is a default
    table: Any = None  # a NumPy array of objects, if all its elements are literals
    depth: int = 0  # how many lazy operations are nested in it

    def place(self, index: Index) -> Place:
        """An item of an array that has a `root`."""
        place = self.item(index)
        assert isinstance(place, Place)
        return place

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape of an array whose shape is known to be constant."""
        return tuple(map(build.value_of, self.shape))

    @property
    def type(self) -> Type:
        return computed(self.dtype)

    @property
    def title(self) -> str:
        """What a message calls the array."""
        return f"`{self.name}`" if self.name else "the array"

    @property
    def acts_fixed(self) -> bool:
        return self.fixed or self.spilled

    @property
    def is_view(self) -> bool:
        """Whether the array is a window on a buffer, which a name can share with no copy."""
        return isinstance(self.root, ir.Buffer) and not (self.fixed or self.gather)


@dataclass(eq=False)
class Handle:
    """The buffer of an array name that is rebound at run time; see `handles.py`.

    If the branches that first bind the name give it different `shapes`, the variables in `sizes`
    hold the shape at run time.
    """

    buffer: ir.Buffer
    dtype: DType
    path: ir.Path
    sizes: tuple[ir.Var, ...]
    block: Block
    hint: Hint
    shapes: list[Index] = field(default_factory=list)


@dataclass(eq=False)
class Local:
    """A local name in one pass over a body. `type` is None unless it holds a typed single value."""

    name: str
    key: Hashable  # its name, and the parallel loop that it is private to
    hint: Hint
    stretch: object  # the `Context.stretch` where it was first bound
    nest: Nest | None
    value: Value = POISON
    type: Type | None = None
    parts: tuple[Local, ...] = ()  # while `value` is a tuple, the locals that hold its items
    pending: Weak | None = None  # what a read gives while the type is still unknown
    var: ir.Var | None = None  # holds it if it is mutable
    handle: Handle | None = None
    memory: Array | None = None  # holds a fixed array that is hinted "in_memory"
    const: bool = False
    integer: bool = False  # it holds a 64-bit integer for now, though its type is a float
    read_only: str | None = None  # why its parts cannot be written


@dataclass(eq=False)
class Entry:
    """A top-level declaration. It is parsed and evaluated when first needed, and only once."""

    written: syntax.Declaration | Callable[[], syntax.Declaration]  # a function until it is parsed
    module: Module
    evaluate: Callable[[Entry], Value]
    outcome: tuple[Value] | Refusal | None = None

    @property
    def node(self) -> syntax.Declaration:
        if not isinstance(self.written, syntax.Declaration):
            self.written = self.written()
        return self.written

    @property
    def value(self) -> Value:
        if self.outcome is None:
            try:
                with self.module.defining(self.node):
                    self.outcome = (self.evaluate(self),)
            except Refusal as refusal:
                self.outcome = refusal
        if isinstance(self.outcome, Refusal):
            raise Refusal(*self.outcome.diagnostics)
        return self.outcome[0]

    @property
    def definition(self) -> Def:
        """The value of an entry that is known to be a def or a kernel."""
        assert isinstance(self.value, Def)
        return self.value


@dataclass(eq=False, repr=False)
class Module:
    """One file's top-level names. An imported name shares the entry of the file that defines it."""

    source: Source
    key: str  # the path that imports find it by, or "" for the main file
    prefix: str  # qualifies its uniforms and defs: "" in the main file, "lib." in lib.gk
    in_library: bool
    prelude: bool  # it is one of the library files that need no import
    doc: str | None = None
    names: dict[str, Entry] = field(default_factory=dict)
    _open: list[syntax.Declaration] = field(default_factory=list)

    @contextmanager
    def defining(self, node: syntax.Declaration) -> Iterator[None]:
        """Marks a declaration as being evaluated, to catch one that depends on itself."""
        if any(node is other for other in self._open):
            raise Refusal(Diagnostic(node.span, f"`{node.name}` is defined in terms of itself"))
        self._open.append(node)
        try:
            yield
        finally:
            self._open.pop()

    def is_generic_struct(self, node: syntax.Expr) -> bool:
        entry = self.names.get(node.id) if isinstance(node, syntax.Name) else None
        return bool(entry and isinstance(entry.node, syntax.Struct) and entry.node.type_params)

    def is_value(self, name: str) -> bool:
        """Whether the name is a constant or a uniform, so that an annotation cannot bind it."""
        entry = self.names.get(name)
        return entry is not None and not isinstance(entry.node, syntax.Definition | syntax.Struct)


@dataclass(eq=False)
class Def:
    """A def or a kernel. It carries its module, where its names are looked up whoever calls it."""

    node: syntax.Definition
    module: Module
    recursive: bool = False  # the error is reported once, and calls of it are dropped
    of: Def | None = None  # if this is `grad(f)`, then `f`

    @cached_property
    def gradient(self) -> Def:
        return Def(self.node, self.module, self.recursive, self)

    @property
    def name(self) -> str:
        return f"grad({self.of.name})" if self.of else self.node.name

    @property
    def result(self) -> syntax.Expr | None:
        """The annotation of the result, unless there is none or it is `-> None`."""
        annotation = self.node.result
        return None if annotation == syntax.Literal(self.node.span, None) else annotation

    def __repr__(self) -> str:
        return self.name


type Operator = str | Def


@dataclass(eq=False)
class Generic:
    """A struct with type parameters."""

    node: syntax.Struct
    module: Module
    instances: dict[tuple[DType, ...], Struct] = field(default_factory=dict)


@dataclass(frozen=True)
class Builtin:
    """A function of the checker's own. `run` takes the context and then the call's arguments.

    With `writes`, the first argument is passed as a place.
    """

    name: str
    run: Callable[..., Value]
    writes: bool = False

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Uniform:
    key: str
    name: str
    default: ir.Const


@dataclass(frozen=True, eq=False)
class Record:
    """The result of `iinfo` or `finfo`: constants that are read as attributes."""

    name: str
    fields: dict[str, Value]


@dataclass(frozen=True)
class Range:
    start: ir.Expr
    stop: ir.Expr
    step: ir.Expr


@dataclass(frozen=True)
class Parallel:
    ranges: tuple[Range, ...]
    threads: int | None


def known(value: Value) -> Value:
    """The Python number behind a scalar constant; any other value as it is."""
    if isinstance(value, tuple):
        return tuple(map(known, value))
    number: Value = value.value if isinstance(value, ir.Const) else value
    return value if isinstance(number, tuple) else number


def is_constant(value: Value) -> bool:
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    if isinstance(value, Array):
        return value.table is not None
    if isinstance(value, Range):
        return is_constant((value.start, value.stop, value.step))
    if isinstance(value, Parallel):
        return is_constant(value.ranges)
    return isinstance(value, ir.Const) or not isinstance(value, ir.Expr | Weak | Place)


def show_shape(shape: Index) -> str:
    sizes = [str(e.value) if isinstance(e, ir.Const) else getattr(e, "name", "?") for e in shape]
    return f"({', '.join(sizes)}{',' * (len(sizes) == 1)})"


def describe(value: Value) -> str:
    """What kind of thing a value is, in words that can follow "this is" in a message."""
    match value:
        case ir.Expr():
            return str(value.type)
        case Array():
            return f"an array of {value.dtype} with shape {show_shape(value.shape)}"
        case Weak() | bool() | int() | float() | complex():
            sorts = ("a bool", "an integer", "a float", "a complex number")
            return sorts[NUMBERS.index(kind_of(value))]
        case Scalar() | Fixed() | Struct() | Soft():
            return f"the type {value}"
        case Def() | Builtin():
            return f"the function `{value.name}`"
        case Generic():
            return f"the generic struct `{value.node.name}`"
        case tuple():
            return f"a tuple of {len(value)}"
        case str():
            return "a string"
        case None:
            return "None"
        case Record():
            return f"the result of `{value.name}`"
    return "`...`" if value is ... else f"a {type(value).__name__.lower()} object"
