"""Recorded operations (nodes), and the straight-line program (trace) that computes some of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..arrays.transfer import overlap
from ..calls.compiled import State
from ..core.array import Array
from ..core.faults import calling_thread
from ..core.layout import Layout, Shape
from ..core.queue import Runner
from ..dtypes import DType, type_of


@dataclass(frozen=True, eq=False)
class Form:
    """An operation on given types, as a gk expression with `{0}`, `{1}`, ... for its operands.

    A reduction's text also has `{axis}`. If the operation calls `defs` of a user's `module`, the
    text has `{f[0]}`, `{f[1]}`, ... for them. Forms are interned by `form`, so they compare by
    identity.
    """

    text: str
    operands: tuple[DType, ...]
    dtype: DType
    module: State | None = None
    defs: tuple[Any, ...] = ()  # names in `module`, or other modules' defs


form = lru_cache(maxsize=8192)(Form)


def converted(text: str, source: DType, to: DType) -> str:
    return text if source == to else f"{type_of(to)}({text})"


@lru_cache(maxsize=256)
def conversion(source: DType, to: DType) -> Form:
    return form(converted("{0}", source, to), (source,), to)


class Node:
    """One operation over `shape`. An input is a node of that shape, a stored array or a number."""

    __slots__ = (
        "axes",
        "form",
        "inputs",
        "layout",
        "module",
        "owner",
        "runner",
        "shape",
        "spent",
        "thread",
        "tried",
        "used",
        "value",
        "weight",
    )

    def __init__(
        self, form: Form, inputs: list[Any], shape: Shape, layout: Layout, runner: Runner
    ) -> None:
        self.form, self.inputs, self.shape, self.layout = form, inputs, shape, layout
        self.runner = runner  # the queue or the recorder in force when it was called
        self.thread = calling_thread()  # the thread that gets its failure, whoever starts it
        self.axes: Shape | None = None  # the axes that it reduces
        self.module = form.module  # the module whose defs it or its inputs call
        self.weight = 1  # an upper bound on the number of nodes under it, itself included
        self.used = False  # it is another node's input
        self.tried = False  # `_start_each` has tried to start it
        self.spent = False  # a launch has computed it, but not stored it
        self.owner: Callable[[], Array | None] = nobody  # a weak reference to its pending array
        self.value: Array | None = None

    @property
    def is_constant(self) -> bool:
        return self.form.text == "{0}" and not isinstance(self.inputs[0], Node | Array)


def nobody() -> None:
    return None


# A form, and then for each operand: an earlier instruction's number, `~k` for leaf k, or None for
# the next of the trace's `numbers`.
Instruction = tuple[Any, ...]


class Trace:
    """The nodes under some roots, as `instructions` in which each node follows its inputs.

    `leaves` are the stored arrays that they read, and `numbers` their scalar operands. `again` has
    the nodes that repeat some of an earlier launch's work.
    """

    __slots__ = ("_places", "again", "instructions", "leaves", "nodes", "numbers")

    def __init__(self, root: Node) -> None:
        self.nodes: dict[Node, int] = {}
        self.instructions: list[Instruction] = []
        self.leaves: list[Array] = []
        self.numbers: list[Any] = []
        self.again: set[Node] = set()
        self._places: dict[tuple[int, Layout], int] = {}
        self.add(root)

    def leaf(self, array: Array) -> int:
        place = self._places.setdefault((array.address, array.layout), len(self.leaves))
        if place == len(self.leaves):
            self.leaves.append(array)
        return place

    def in_the_way(self, to: Array) -> bool:
        """Whether an element of `to` is read by an iteration other than the one that writes it."""
        return any(
            leaf.block is to.block
            and (leaf.address != to.address or leaf.layout is not to.layout)
            and overlap(leaf, to)
            for leaf in self.leaves
        )

    def add(self, node: Node) -> int:
        known = self.nodes.get(node)
        if known is not None:
            return known
        instruction: list[Any] = [node.form]
        numbers: tuple[Any, ...] = ()
        again = node.spent
        for item in node.inputs:
            if type(item) is Node:
                if item.value is None:
                    instruction.append(self.add(item))
                    again = again or item in self.again
                else:
                    instruction.append(~self.leaf(item.value))
            elif type(item) is Array:
                instruction.append(~self.leaf(item))
            else:
                instruction.append(None)
                numbers += (item,)
        self.numbers += numbers
        if again:
            self.again.add(node)
        number = self.nodes[node] = len(self.instructions)
        self.instructions.append(tuple(instruction))
        return number


def is_flat(node: Node) -> bool:
    """Whether the node reduces no axis or every axis, so that others can share its loop."""
    return node.axes is None or len(node.axes) == len(node.shape)


def can_join(roots: list[Node], other: Node) -> bool:
    if other.shape != roots[0].shape or other.runner is not roots[0].runner or not is_flat(other):
        return False
    return all(node.module is other.module for node in roots)


def share_work(trace: Trace, other: Node) -> bool:
    return not trace.nodes.keys().isdisjoint(Trace(other).nodes)
