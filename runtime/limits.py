"""Refusing a launch whose sizes would overflow the arithmetic that schedules it."""

from __future__ import annotations

import math
from functools import reduce

from ..codegen.facts import Facts, evaluate
from ..codegen.plan import Sample, Site
from ..dsl import build, ir, walk
from ..dsl.errors import OutOfMemoryError
from ..dsl.limits import MOST_ITERATIONS, require_countable
from ..dsl.types import I64

_MOST_BYTES = 2**44  # of an array that an iteration makes


class Limits:
    """The loops and the arrays of a site whose sizes the host knows.

    `guard` joins that of every variant, so a launch past a limit finds none, and reaches `check`.
    """

    def __init__(self, site: Site, sample: Sample) -> None:
        facts = Facts(site.scalars, sample)
        self._sized: list[tuple[ir.Nest | ir.Alloc, list[ir.Expr]]] = []
        for node in walk.walk(site.body):
            if isinstance(node, ir.Let) and facts.is_host(node.value):
                facts.params[node.var] = facts.on_host(node.value)
            elif isinstance(node, ir.Nest | ir.Alloc):
                sizes = node.shape if isinstance(node, ir.Alloc) else [a.count for a in node.axes]
                if known := [facts.on_host(size) for size in sizes if facts.is_host(size)]:
                    self._sized.append((node, known))
        self.guard = tuple(
            dict.fromkeys(_within(sizes, _most(node)) for node, sizes in self._sized)
        )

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


def _most(node: ir.Nest | ir.Alloc) -> int:
    if isinstance(node, ir.Nest):
        return MOST_ITERATIONS
    return _MOST_BYTES // max(node.buffer.type.dtype.itemsize, 1)


def _within(sizes: list[ir.Expr], most: int) -> ir.Expr:
    """The host does not wrap an `exact` product, so this holds only if the true one is in range."""
    factors = [build.op("max", size, 1) for size in sizes] if len(sizes) > 1 else sizes
    product = reduce(lambda a, b: ir.Op(I64, "mul", (a, b), exact=True), factors)
    return build.op("le", product, most)
