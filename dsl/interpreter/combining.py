"""Combines a reduction's iterations in the order that `ir.order` defines.

The arrays here have a row for each outer task, and a column for each iteration or run. Where the
order pads with the identity, this code skips the combining instead, which gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..ir.ops import Values
from ..ir.order import BLOCK, LANES, STEPS
from .batched import widen

# Combines two values task by task.
Combine = Callable[[Values, Values], Values]


def _pairs(combine: Combine, left: Values, right: Values) -> Values:
    """Combines column by column. Columns that `right` lacks pass through."""
    columns, item = right.shape[1], right.shape[2:]
    if not columns:
        return left
    tasks = len(right) * columns
    both = combine(left[:, :columns].reshape(tasks, *item), right.reshape(tasks, *item))
    both = widen(both, tasks).reshape(right.shape)
    return both if columns == left.shape[1] else _side_by_side([both, left[:, columns:]])


def _side_by_side(parts: list[Values]) -> Values:
    # Without `dtype`, NumPy would pack the fields of structs.
    return np.concatenate(parts, axis=1, dtype=parts[0].dtype)


def _runs(combine: Combine, iterations: Values) -> Values:
    """Folds each row's iterations into runs. The first iteration must be the first of a block."""
    rows, count, *item = iterations.shape
    blocks = count // BLOCK
    whole = iterations[:, : blocks * BLOCK].reshape(rows, blocks, STEPS, LANES, *item)
    steps = [whole[:, :, step].reshape(rows, blocks * LANES, *item) for step in range(STEPS)]
    last = iterations[:, blocks * BLOCK :]
    early, late = steps[0], last[:, :LANES]
    for step in range(1, STEPS):
        early = _pairs(combine, early, steps[step])
        late = _pairs(combine, late, last[:, step * LANES : (step + 1) * LANES])
    return _side_by_side([early, late])


def _tree(combine: Combine, columns: Values) -> Values:
    """Combines each row's runs as a balanced tree of neighbours."""
    while columns.shape[1] > 1:
        columns = _pairs(combine, columns[:, 0::2], columns[:, 1::2])
    return columns[:, 0]


class Subtrees:
    """Combines a reduction that arrives in batches.

    Every batch but the last has the same number of blocks, a power of two. So each is a subtree.
    """

    def __init__(self, combine: Combine) -> None:
        self.combine = combine
        self.batches = 0
        self.open: list[Values] = []  # whole subtrees that lack a right neighbour, largest first

    def add(self, iterations: Values, commutative: bool) -> None:
        runs = _runs(self.combine, iterations) if commutative else iterations
        self.open.append(_tree(self.combine, runs))
        self.batches += 1
        while len(self.open) > self.batches.bit_count():
            self._merge()

    def result(self) -> Values:
        while len(self.open) > 1:
            self._merge()
        return self.open[0]

    def _merge(self) -> None:
        self.open[-2:] = [self.combine(*self.open[-2:])]


def carry(total: Values, part: Values) -> tuple[Values, Values]:
    """The new total and part at the end of a block of terms, as in `passes.sums.carry`."""
    new = total + part
    return new, np.where(np.isfinite(new), part - (new - total), new.dtype.type(-0.0))
