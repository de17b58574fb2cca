"""Recorded operations (nodes), and the straight-line program (trace) that computes some of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from threading import Thread
from typing import Any

from ..arrays.transfer import overlap
from ..calls.compiled import State
from ..core.array import Array
from ..core.faults import caller, calling_thread
from ..core.layout import Layout, Shape
from ..core.memory import Block
from ..core.queue import Runner
from ..dtypes import DType, type_of

_new = object.__new__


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
    """One operation over `shape`. An input is a node of that shape or none, an array or a number.

    `new_node` makes one, which is quicker than a call of the class.
    """

    __slots__ = (
        "axes",
        "form",
        "inputs",
        "joins",
        "layout",
        "module",
        "owner",
        "runner",
        "shape",
        "spent",
        "stamp",
        "thread",
        "tried",
        "uses",
        "value",
        "weight",
    )
    form: Form
    inputs: Sequence[Any]
    shape: Shape
    layout: Layout  # of its pending array
    runner: Runner  # the queue or the recorder in force when it was called
    thread: Thread  # the thread that gets its failure, whoever starts it
    axes: Shape | None  # the axes that it reduces
    module: State | None  # the module whose defs it or its inputs call
    # Its runner, if it is an ordinary input: no reduction, constant or element, and with no module.
    joins: Runner | None
    weight: int  # an upper bound on the number of nodes under it, itself included
    stamp: int  # for counting those nodes; see cuts.py
    uses: int  # how often it is another node's input
    tried: bool  # `_start_each` has tried to start it
    spent: bool  # a launch has computed it, but not stored it
    owner: Callable[[], Array | None]  # a weak reference to its pending array
    value: Array | None

    @property
    def is_constant(self) -> bool:
        return self.form.text == "{0}" and type(self.inputs[0]) not in (Node, Array)


def nobody() -> None:
    return None


def new_node(
    form: Form, inputs: Sequence[Any], shape: Shape, layout: Layout, runner: Runner, weight: int
) -> Node:
    node = _new(Node)
    node.form, node.inputs, node.shape = form, inputs, shape
    node.layout, node.runner, node.weight = layout, runner, weight
    node.owner = nobody
    node.axes = node.value = node.module = node.joins = None
    node.tried = node.spent = False
    node.uses = node.stamp = 0
    try:
        node.thread = caller.thread
    except AttributeError:
        node.thread = calling_thread()
    return node


def copy_of(node: Node) -> Node:
    """A node with the same value, for the same runner and thread."""
    layout = node.layout
    form = conversion(layout.dtype, layout.dtype)
    copy = new_node(form, (node,), layout.shape, layout, node.runner, node.weight + 1)
    copy.module, copy.thread = node.module, node.thread
    return copy


# A form, and then for each operand: an earlier instruction's number, `~k` for leaf k, or None for
# the next of the trace's `numbers`.
Instruction = tuple[Any, ...]

# Which iterations read an element that a loop writes: none, only the one that writes it, or others.
Reading = int
NOT_AT_ALL, IN_PLACE, ELSEWHERE = range(3)


class Trace:
    """The nodes under some roots, as `instructions` in which each node follows its inputs.

    `leaves` are the stored arrays that they read, and `numbers` their scalar operands. `repeats`
    says whether an earlier launch has computed any of the nodes.
    """

    __slots__ = ("_places", "instructions", "leaves", "nodes", "numbers", "repeats")

    def __init__(self, root: Node) -> None:
        self.nodes: dict[Node, int] = {}
        self.instructions: list[Instruction] = []
        self.leaves: list[Array] = []
        self.numbers: list[Any] = []
        self.repeats = False
        self._places: dict[tuple[int, Layout], int] = {}
        self.add(root)

    def leaf(self, array: Array) -> int:
        place = self._places.setdefault((array.address, array.layout), len(self.leaves))
        if place == len(self.leaves):
            self.leaves.append(array)
        return place

    def add(self, node: Node) -> int:
        """Adds a node that the trace lacks, and returns its number."""
        nodes, leaves = self.nodes, self.leaves
        instruction: Instruction = (node.form,)
        numbers: tuple[Any, ...] = ()
        for item in node.inputs:
            if type(item) is Node:
                if item.value is None:
                    instruction += (nodes[item] if item in nodes else self.add(item),)
                    continue
                item = item.value
            elif type(item) is not Array:
                instruction += (None,)
                numbers += (item,)
                continue
            count = len(leaves)  # `leaf`, written out to save its call
            place = self._places.setdefault((item.address, item.layout), count)
            if place == count:
                leaves.append(item)
            instruction += (~place,)
        if numbers:
            self.numbers += numbers
        if node.spent:
            self.repeats = True
        number = nodes[node] = len(nodes)
        self.instructions.append(instruction)
        return number

    def repeated(self) -> list[Node]:
        """The nodes that repeat some of an earlier launch's work."""
        found: dict[Node, None] = {}
        for node in self.nodes:
            if node.spent or any(type(item) is Node and item in found for item in node.inputs):
                found[node] = None
        return list(found)

    def reading(self, to: Array) -> Reading:
        """How the trace reads the elements of an array that it is to write."""
        found = NOT_AT_ALL
        for leaf in self.leaves:
            if leaf.low < to.high and to.low < leaf.high:
                if leaf.address == to.address and leaf.layout is to.layout:
                    found = IN_PLACE
                elif overlap(leaf, to):
                    return ELSEWHERE
        return found


def reads(node: Node, block: Block, seen: set[Node]) -> bool:
    """Whether any leaf under the node lies in the block. `seen` gathers nodes that have none."""
    for item in node.inputs:
        if type(item) is Node:
            if item.value is None:
                if item not in seen and reads(item, block, seen):
                    return True
                continue
            item = item.value
        if type(item) is Array and item.block is block:
            return True
    seen.add(node)
    return False


def is_flat(node: Node) -> bool:
    """Whether the node reduces no axis or every axis, so that others can share its loop."""
    return node.axes is None or len(node.axes) == len(node.shape)


def can_join(roots: list[Node], other: Node) -> bool:
    if other.shape != roots[0].shape or other.runner is not roots[0].runner or not is_flat(other):
        return False
    return all(node.module is other.module for node in roots)


def share_work(trace: Trace, other: Node) -> bool:
    return not trace.nodes.keys().isdisjoint(Trace(other).nodes)
