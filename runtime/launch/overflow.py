"""Refusing a launch whose sizes would overflow the arithmetic that schedules it."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce
from typing import Any

from ...codegen.lowering.facts import Facts, evaluate
from ...codegen.plan import Sample, Site
from ...dsl import ir
from ...dsl.errors import OutOfMemoryError
from ...dsl.ir import build, effects, walk
from ...dsl.ir.limits import MOST_ITERATIONS, require_countable
from ...dsl.types import I64

_MOST_BYTES = 2**44  # of an array that an iteration makes


class Limits:
    """Limits on those loops and local arrays of a site whose sizes the host knows.

    `guard` is added to every variant's guard. So a launch past a limit finds no variant, and
    reaches `check`, which raises.
    """

    def __init__(self, site: Site, sample: Sample) -> None:
        self._sized: list[tuple[ir.Nest | ir.Alloc, list[ir.Expr]]] = []
        self._find(site.body, Facts(site.scalars, sample))
        self.guard = tuple(
            dict.fromkeys(_within(sizes, _most(node)) for node, sizes in self._sized)
        )

    def _find(self, block: ir.Block, facts: Facts) -> None:
        """Skips branches: a size in a branch that is not taken may be anything."""
        for stmt in effects.unconditional(block):
            if isinstance(stmt, ir.Let) and facts.is_host(stmt.value):
                facts.params[stmt.var] = facts.on_host(stmt.value)
            elif isinstance(stmt, ir.Nest | ir.Alloc):
                sizes = stmt.shape if isinstance(stmt, ir.Alloc) else [a.count for a in stmt.axes]
                if known := [facts.on_host(size) for size in sizes if facts.is_host(size)]:
                    self._sized.append((stmt, known))
                if isinstance(stmt, ir.Nest):
                    self._find(stmt.body, facts)

    def check(self, sample: Sample) -> None:
        for node, sizes in self._sized:
            folded = (evaluate(size, sample.buffers, sample.scalars) for size in sizes)
            counts = [size.value for size in folded if isinstance(size, ir.Const)]
            if isinstance(node, ir.Nest):
                require_countable(counts, node.span)
            elif math.prod(max(count, 1) for count in counts) > _most(node):
                where = f"{node.span}: " if node.span else ""
                raise OutOfMemoryError(
                    f"{where}an iteration cannot have an array of {' x '.join(map(str, counts))} "
                    f"elements of {node.buffer.type}"
                )


def wrapping(guard: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
    """The guard, with its integers of under 64 bits wrapping as they did when lowering tested it.

    The host does not wrap an operation that is marked `exact`. But an operation may be exact only
    inside some branch, and a launch that does not take that branch can give it any value.
    """

    def change(node: Any) -> Any:
        is_narrow = isinstance(node, ir.Op) and node.exact and node.type is not I64
        return replace(node, exact=False) if is_narrow else node

    return tuple(walk.rewrite(test, change) for test in guard)


def _most(node: ir.Nest | ir.Alloc) -> int:
    if isinstance(node, ir.Nest):
        return MOST_ITERATIONS
    return _MOST_BYTES // max(node.buffer.type.dtype.itemsize, 1)


def _within(sizes: list[ir.Expr], most: int) -> ir.Expr:
    """A test that the product of `sizes` is at most `most`.

    The product is marked `exact`, so the host computes it in Python's integers and cannot overflow.
    """
    factors = [build.op("max", size, 1) for size in sizes] if len(sizes) > 1 else sizes
    product = reduce(lambda a, b: ir.Op(I64, "mul", (a, b), exact=True), factors)
    return build.op("le", product, most)
