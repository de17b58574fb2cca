"""Reads a generic parameter's annotation, for an argument that has no gk type of its own.

Python may pass a dict or a NumPy record for `p: Pair[T]`. The runtime then asks `type_paths` where
`T` occurs in a `Pair`, infers `T` from the argument's fields, and asks `annotated_type` for the
struct that results.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from . import syntax
from .checker import constants, parameters
from .checker.frame import Frame
from .checker.precision import stored
from .checker.refusals import Refusal
from .checker.values import Def, Generic
from .program import Program, elaborating
from .types import Type

# A way into a value. Each level is a field's name, or None for any item of a fixed array.
Path = tuple[str | None, ...]


def _find(program: Program, definition: str, parameter: str) -> tuple[Def, syntax.Expr]:
    """The definition, and the annotation of the parameter or of its elements."""
    callee = program.main.names[definition].definition
    annotation = next(p.annotation for p in callee.node.params if p.name == parameter)
    return callee, parameters.split(Frame(callee.module), annotation)[0]


def _names(
    frame: Frame, node: syntax.Expr, within: tuple[Generic, ...]
) -> Iterator[tuple[str, Path]]:
    """Each name that an annotation uses as a type, with the path to a part of that type."""
    head, dims = parameters.split(frame, node)
    items: Path = (None,) * len(dims)
    if isinstance(head, syntax.Name):
        yield head.id, items
    elif isinstance(head, syntax.Subscript) and isinstance(head.value, syntax.Name):
        generic = frame.module.names[head.value.id].value
        assert isinstance(generic, Generic)
        if generic in within:  # it holds itself, which is reported when its type is made
            return
        arguments = dict(zip(generic.node.type_params, head.items, strict=False))
        for field in generic.node.fields:
            for inner, path in _names(Frame(generic.module), field.annotation, (*within, generic)):
                if inner in arguments:
                    for name, rest in _names(frame, arguments[inner], within):
                        yield name, (*items, field.name, *path, *rest)


def type_paths(program: Program, definition: str, parameter: str) -> list[tuple[str, Path]]:
    """Each type parameter in an annotation, with the path to a part that has that type.

    If `P[T]` has the field `a: T`, then in `P[P[T]]` the path of `T` is `("a", "a")`.
    """
    callee, head = _find(program, definition, parameter)
    with elaborating(program.loader, head.span):
        found = _names(Frame(callee.module), head, ())
        return [(name, path) for name, path in found if name in callee.node.type_params]


def annotated_type(
    program: Program, definition: str, parameter: str, known: Mapping[str, object]
) -> Type:
    """The type of a value or an element, given the type parameters and the `const` arguments."""
    callee, head = _find(program, definition, parameter)
    try:
        with elaborating(program.loader, head.span):
            cx = program.world.context(program.main, callee.node)
            statics = {name: constants.from_python(cx, value) for name, value in known.items()}
            return stored(parameters.type_of(cx, Frame(callee.module, statics), head))
    except Refusal as refusal:
        raise TypeError(
            f"{definition}(): {parameter!r}: {refusal.diagnostics[0].message}"
        ) from None
