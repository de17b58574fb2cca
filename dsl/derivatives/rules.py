"""What the passes of this folder ask of the checker."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .. import ir
from ..span import Span


@dataclass(frozen=True)
class Rules:
    """What only the checker can supply.

    `library(name, *args)` calls a def of stdlib/_derivatives.gk. `own(function, args, changes)`
    calls the function's own rule, or gives None if it has none. `changes` has an entry for each
    argument that holds floats.
    """

    library: Callable[..., ir.Expr]
    own: Callable[[ir.Function, Sequence[ir.Expr], Sequence[ir.Expr]], ir.Expr | None]


def is_library(span: Span | None) -> bool:
    return span is not None and span.source.name.startswith("std/")
