"""The types that a checked program and its caller exchange: options, declarations, arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from . import ir, syntax
from .span import Span
from .types import Struct, Type

Precision = Literal["single", "double", "mixed"]
Math = Literal["ieee", "reproducible", "fast"]
Mode = Literal["outputs", "jvp", "vjp", "grad", "value_and_grad"]


@dataclass(frozen=True)
class Options:
    """How a module is compiled. `checks` turns bounds checks on, and `constants` overrides some.

    A pickle from before a field was added lacks it, and reads the default from the class.
    """

    precision: Precision = "single"
    math: Math = "ieee"
    checks: bool = True
    constants: Mapping[str, object] = field(default_factory=dict)
    contract: bool = False

    def __post_init__(self) -> None:
        for name, allowed in (("precision", get_args(Precision)), ("math", get_args(Math))):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}")


@dataclass(frozen=True)
class Parameter:
    """A kernel's parameter as declared.

    `type` is the type of the value or of an element. It is None if it depends on the call; if it is
    simply a type parameter, `generic` names that. `rank` is None for `T[...]` and for a single
    value. A parameter such as `real[3]` counts as an array. With `has_default`, `default` is a
    Python value.
    """

    name: str
    kind: Literal["array", "value", "const"]
    tree: syntax.Expr = field(compare=False)  # of the annotation, without `mut`
    type: Type | None = None
    generic: str | None = None
    rank: int | None = None
    mutable: bool = False
    has_default: bool = False
    default: object = None

    @property
    def annotation(self) -> str:
        """The annotation as written, for messages."""
        return "mut " * self.mutable + self.tree.text


@dataclass(frozen=True)
class KernelInfo:
    name: str
    doc: str | None
    params: tuple[Parameter, ...]
    type_params: tuple[str, ...]
    result: syntax.Expr | None = field(compare=False)  # its annotation, unless that is `None`
    span: Span


@dataclass(frozen=True)
class StructInfo:
    """A struct's declaration. A generic one has no `type` until it is given type arguments."""

    name: str
    doc: str | None
    type: Struct | None
    type_params: tuple[str, ...]
    defaults: Mapping[str, ir.Const]


@dataclass(frozen=True)
class UniformInfo:
    """`key` is unique among a module and its imports, and is the one in `ir.Kernel.uniforms`."""

    key: str
    name: str
    default: ir.Const


@dataclass(frozen=True)
class DefRef:
    """A def as a `const` argument, named by its module and its name there.

    `"f"` is in the main file, `"lib.f"` in the imported lib.gk, and `"1:f"` in another program,
    which was given the prefix `"1:"` by `guests.admit`.
    """

    name: str


@dataclass(frozen=True)
class ArrayArg:
    """An array's element type and rank.

    `same_as` is the position of an earlier argument that is the very same view. It is given only if
    one of the two is `mut`. No other argument overlaps a `mut` one.
    """

    type: Type
    rank: int
    same_as: int | None = None


@dataclass(frozen=True)
class ValueArg:
    """A scalar or a struct. A Python number is given as its class, and has no type of its own."""

    type: Type | type[bool] | type[int] | type[float] | type[complex]


@dataclass(frozen=True, eq=False)
class ConstArg:
    """A number, None, a `Type`, a `DefRef`, or a tuple of these."""

    value: object

    # By `repr` too, because 1, 1.0 and True must differ.
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ConstArg) or repr(self.value) != repr(other.value):
            return False
        return not isinstance(self.value, Struct) or self.value == other.value

    def __hash__(self) -> int:
        return hash(repr(self.value))


@dataclass(frozen=True)
class Derivative:
    """One step from a kernel to a derivative of it. The steps follow the arguments' types.

    The first step is always "outputs", which makes results of the `mut` parameters. `inputs` are
    positions among the parameters that are not `const`. `outputs` are those that have a cotangent.
    """

    mode: Mode
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


Argument = ArrayArg | ValueArg | ConstArg | Derivative
