"""Watches the interpreter for races, reads of memory never written, and the first NaN."""

from __future__ import annotations

import bisect
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from .. import ir
from ..errors import SanitizerError, located
from ..ir import effects, ops, walk
from ..ir.effects import Access
from ..ir.ops import Values
from ..span import Span
from ..types import I64, scalar_count
from . import batched
from .buffers import Place, Storage
from .tasks import Tasks


def _picks(nest: ir.Nest) -> bool:
    """Whether this nest assigns through an index array. It handles repeated indices itself."""
    if nest.explicit:
        return False
    places = [(write.index, write.path) for write in walk.find(nest, effects.WRITES)]
    return any(let.var in walk.names(places) for let in walk.find(nest, ir.Let))


class _Visits:
    """For each scalar of a storage, two of the iterations that made one kind of access to it.

    Two are enough to find a race, since any iteration differs from one of them. 0 means no
    iteration.
    """

    def __init__(self, example: Access, size: int) -> None:
        self.example = example
        self.iterations = np.zeros(size, np.int64), np.zeros(size, np.int64)
        self.lines = np.zeros(size, np.int32), np.zeros(size, np.int32)

    def add(self, scalars: Values, iterations: Values, line: int) -> None:
        first, second = self.iterations
        new = first[scalars] == 0
        first[scalars[new]], self.lines[0][scalars[new]] = iterations[new], line
        other = first[scalars] != iterations
        second[scalars[other]], self.lines[1][scalars[other]] = iterations[other], line

    def rival(self, scalars: Values, iterations: Values) -> tuple[int, int, int] | None:
        """Finds the first of `scalars` that a different iteration has visited.

        The result is its position, that iteration, and the number of the line that made the visit.
        """
        for visitors, lines in zip(self.iterations, self.lines, strict=True):
            seen = visitors[scalars]
            clash = (seen != 0) & (seen != iterations)
            if clash.any():
                k = int(clash.argmax())
                return k, int(seen[k]), int(lines[scalars[k]])
        return None


class _Level:
    """One execution of a parallel nest. Its iterations are numbered from 1, across all groups."""

    def __init__(self, nest: ir.Nest, shared: set[Storage]) -> None:
        self.nest = nest
        self.indices = effects.loop_indices(nest)
        self.number = ir.Var(I64, "iteration")
        self.visits: dict[Storage, dict[str, _Visits]] = {storage: {} for storage in shared}
        self.next = 1
        # For each batch: its first number, and the values of its indices and of its group's number.
        self.starts: list[int] = []
        self.batches: list[Sequence[Values]] = []

    def values_of(self, iteration: int) -> list[int]:
        batch = bisect.bisect(self.starts, iteration) - 1
        return batched.at_task(self.batches[batch], iteration - self.starts[batch])


class Sanitizer:
    def __init__(self) -> None:
        self.levels: list[_Level] = []
        self.spans: dict[Span | None, int] = {}
        self.warned = False

    def allocated(self, storage: Storage) -> None:
        storage.written = np.zeros(storage.array.size * scalar_count(storage.type), bool)

    @contextmanager
    def watching(self, nest: ir.Nest, tasks: Tasks) -> Iterator[list[ir.Let]]:
        """Watches a parallel nest. It yields the indices whose values `begin` must be given."""
        # What an iteration allocates is not bound yet, and so is not watched at this level.
        inside = set(walk.bound(nest))
        shared = {s for b in effects.written(nest) - inside for s in tasks.frame.behind(b)}
        self.levels.append(_Level(nest, set() if _picks(nest) else shared))
        try:
            yield self.levels[-1].indices
        finally:
            self.levels.pop()

    def begin(self, tasks: Tasks, indices: Sequence[Values]) -> None:
        """Numbers a new batch of the innermost parallel nest's iterations."""
        level = self.levels[-1]
        tasks.bind(level.number, np.arange(level.next, level.next + tasks.count))
        level.starts.append(level.next)
        level.batches.append([*indices, *(tasks.get(up.number) for up in self.levels[:-1])])
        level.next += tasks.count

    def describe(self, depth: int, iteration: int) -> str:
        """An iteration in words, such as `i=3, j=0`, with the indices of the nests around it."""
        level = self.levels[depth]
        found = level.values_of(iteration)
        own = found[: len(level.indices)]
        if level.nest.explicit:
            text = ", ".join(f"{i.var.name}={v}" for i, v in zip(level.indices, own, strict=True))
        else:
            text = f"element {own}"
        return f"{self.describe(depth - 1, found[-1])}, {text}" if depth else text

    def access(
        self, access: Access, span: Span | None, place: Place, index: Sequence[Values], tasks: Tasks
    ) -> None:
        """Checks and records an access that `tasks` are about to make."""
        storage = place.storage
        if storage.written is None and not any(storage in level.visits for level in self.levels):
            return
        start, width = batched.scalar_range(storage.type, place.keys)
        per_element = scalar_count(storage.type)
        first = batched.widen(place.address * per_element + start, tasks.count)
        scalars = (first[:, None] + np.arange(width)).reshape(-1)

        def element(position: int) -> str:
            subscripts = ", ".join(map(str, batched.at_task(index, position // width))) or "()"
            path = batched.scalar_name(storage.type, int(scalars[position]) % per_element)
            return f"{access.buffer.name}[{subscripts}]{path}"

        def actor(position: int) -> str:
            if not self.levels:
                return "the kernel"
            [number] = batched.at_task([tasks.get(self.levels[-1].number)], position // width)
            return f"iteration ({self.describe(len(self.levels) - 1, number)})"

        line = self.spans.setdefault(span, len(self.spans))
        verb = effects.verb(access)
        for depth, level in enumerate(self.levels):
            kinds = level.visits.get(storage)
            if kinds is None:
                continue
            if verb not in kinds:
                kinds[verb] = _Visits(access, storage.array.size * per_element)
            iterations = np.repeat(batched.widen(tasks.get(level.number), tasks.count), width)
            kinds[verb].add(scalars, iterations, line)
            for other_verb, visits in kinds.items():
                conflicts = effects.conflict(access, visits.example)
                if conflicts and (found := visits.rival(scalars, iterations)):
                    position, rival, rival_line = found
                    name = element(position)
                    ours = f"race on {name}: {actor(position)} {verb} it here"
                    theirs = f"and iteration ({self.describe(depth, rival)}) {other_verb} it here"
                    there = list(self.spans)[rival_line]
                    raise SanitizerError(f"{located(span, ours)}\n{located(there, theirs)}")

        if storage.written is not None:
            if isinstance(access, ir.Store):
                storage.written[scalars] = True
            elif not (written := storage.written[scalars]).all():
                position = int(written.argmin())
                message = f"{actor(position)} {verb} {element(position)}, which was never written"
                raise SanitizerError(located(span, message))

    def computed(
        self, name: str, operands: Sequence[Values], result: Values, spans: Sequence[Span | None]
    ) -> None:
        """Warns if an operation has made the kernel's first NaN.

        `spans` has the span of the statement, and then those of the calls that led to it.
        """
        if self.warned or result.dtype.kind != "f" or name in ops.CONVERSIONS:
            return
        made = np.isnan(result)
        if not made.any():
            return
        for operand in operands:
            made = made & ~np.isnan(operand)
        if made.any():
            self.warned = True
            at = tuple(np.argwhere(made)[0])
            shown = ", ".join(str(np.broadcast_to(x, made.shape)[at]) for x in operands)
            known = [span for span in spans if span]
            message = f"the first NaN is made here, by {name}({shown})"
            lines = [located(known[0] if known else None, message)]
            lines += [f"   note: called from {span}" for span in known[1:]]
            warnings.warn("\n".join(lines), RuntimeWarning, stacklevel=2)
