"""The part of an array that some code can reach, so that an iteration need not copy all of it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from .. import ir
from ..ir import build, effects, walk
from .nodes import Name
from .writer import ZERO, Index


@dataclass(frozen=True)
class Row:
    """Has the array's rank. Along each axis in `fixed` it has one element, if the array has any."""

    fixed: dict[int, ir.Expr]
    shape: Index

    @staticmethod
    def of(accesses: Sequence[effects.Access], shape: Index, varying: Collection[Name]) -> Row:
        """An axis is fixed if all accesses have one subscript there, with no `varying` name."""
        fixed = {}
        for axis, (first, *others) in enumerate(zip(*(a.index for a in accesses), strict=True)):
            steady = not any(name in varying for name in walk.names(first))
            if steady and {first}.issuperset(others) and not walk.holds(first, ir.Load, ir.Call):
                # An access that is out of bounds fails by its own guard.
                last = build.op("sub", shape[axis], 1)
                fixed[axis] = build.op("max", build.op("min", first, last), 0)
        extents = (build.op("min", n, 1) if k in fixed else n for k, n in enumerate(shape))
        return Row(fixed, tuple(extents))

    def in_array(self, index: Index) -> Index:
        return tuple(self.fixed.get(axis, k) for axis, k in enumerate(index))

    def in_row(self, index: Index) -> Index:
        return tuple(ZERO if axis in self.fixed else k for axis, k in enumerate(index))
