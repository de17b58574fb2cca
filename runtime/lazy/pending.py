"""Lazy arrays: which operations are pending, and when they have to start.

An operation of `gk.array_api` launches nothing. It returns a pending `Array`, which has a `Node`
and no memory. A node's inputs are other nodes, stored arrays and numbers. When a value is needed,
its node becomes the root of one fused kernel (see plans.py). For stored arrays x and y:

    t = x * 2    Records a node, and marks x's block as READ.
    z = t + y    Records a node whose inputs are t's node and y.
    gk.eval(z)   Launches one kernel for `x * 2 + y`. z gets memory, and t stays pending.
    x += 1       Records `x + 1`, defers its assignment to x, and marks x's block as WRITTEN.
    gk.eval(x)   Starts t, which must read the old x, and then the assignment.

All the nodes under a root have one shape, so that a root is one loop. An operand that is broadcast,
viewed or reduced is therefore stored first. At most one assignment is deferred. Pending nodes read
the values from before it, and any later use of its block starts it. The limits below bound the size
of a kernel, the number of pending arrays, and the memory that they keep alive.

A block's `lazy` flag is cleared only once the work is in a queue, so that other threads can test
the flag without taking the lock.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterable, Sequence
from functools import lru_cache
from threading import get_ident
from typing import Any

from ..core import hooks, scope
from ..core.array import Array
from ..core.backend import Backend
from ..core.faults import caller, calling_thread
from ..core.layout import Layout, Shape, dense, pending_form
from ..core.locks import Lock
from ..core.memory import READ, WRITTEN, Block
from ..core.queue import Runner
from ..dtypes import DType
from . import plans
from .interrupts import uninterrupted
from .nodes import Form, Node, Trace, can_join, conversion, is_flat, nobody, share_work
from .windows import is_large

MOST_NODES = 48  # under one root
MOST_PENDING = 64  # arrays
_MOST_ROOTS = 6  # of one launch
# Nodes may hold this many bytes, or this many times the largest block among them.
FREELY_HELD, MOST_HELD = 64 << 20, 6

_new = object.__new__
_ref = weakref.ref


@lru_cache(maxsize=4096)
def pending_layout(backend: Backend, dtype: DType, shape: Shape) -> Layout:
    return pending_form(dense(backend, dtype, shape))


class Backlog(hooks.LazyWork):
    """All pending work in the process. Its one instance is `backlog`."""

    def __init__(self) -> None:
        self.lock = Lock()
        self._arrays: list[weakref.ref[Array]] = []  # all that may be pending, oldest first
        self._totals: list[weakref.ref[Array]] = []  # those of them that reduce every axis
        self._write: tuple[Node, Array] | None = None  # the deferred assignment, and its target
        self._launching = 0  # the thread that is launching lazy work, which must not start more
        self._unaudited = 0  # bytes that nodes have begun to keep alive since the last `_audit`

    # Recording

    def record(
        self,
        form: Form,
        operands: Sequence[Any],
        layout: Layout,
        shape: Shape | None = None,
        axes: Shape | None = None,
    ) -> Array:
        """A pending array of `layout`. A reduction gives its operand's `shape`, and the `axes`."""
        array = _new(Array)
        array.layout, array.node, array.is_scalar = layout, None, not layout.shape
        with self.lock:
            node, shared = self._new_node(form, operands, layout, shape or layout.shape)
            node.axes = axes
            self._own(array, node)
            if axes is not None and len(axes) == len(node.shape):
                self._totals.append(_ref(array))
            if shared:
                self._start_each([node])
            if len(self._arrays) > 2 * MOST_PENDING or self._unaudited > FREELY_HELD:
                self._audit()
        return array

    def assign(self, to: Array, value: Array) -> None:
        """`to[...] = value`, for a writable array and a pending value that fits it."""
        with self.lock:
            self._start_write()
            if len(self._arrays) > 2 * MOST_PENDING or self._unaudited > FREELY_HELD:
                self._audit()
            layout = pending_layout(to.layout.backend, to.dtype, to.shape)
            node, shared = self._new_node(
                conversion(value.dtype, to.dtype), (value,), layout, to.shape
            )
            if to.node is not None:  # it has no views, so it can simply stand for the new value
                self._own(to, node)
                if shared:
                    self._start(node)
                return
            if to.block.lazy and is_large(layout, to.shape) and Trace(node).in_the_way(to):
                # The assignment needs a temporary copy. If there is no room for one, it must fail
                # now: once deferred, it would keep its arrays alive and fail at every attempt.
                node.runner.temporary(to.dtype, to.shape)
            self._write = node, to
            to.block.lazy = WRITTEN
            if shared or to.block.peer is not None:
                try:
                    self._start_write()
                finally:
                    self._write, to.block.lazy = None, READ  # it cannot be left for later

    def fill(self, targets: Sequence[Array], values: Sequence[Array]) -> None:
        """Assigns to disjoint views of a new array, all of the values' shape, in few loops."""
        first = targets[0]
        layout = pending_layout(first.layout.backend, first.dtype, first.shape)
        with self.lock:
            for start in range(0, len(targets), _MOST_ROOTS):
                roots = []
                for x in values[start : start + _MOST_ROOTS]:
                    if x.node is not None and x.node.module is not None:
                        self._start(x.node)  # two modules cannot share a loop
                    convert = conversion(x.dtype, first.dtype)
                    roots.append(self._new_node(convert, (x,), layout, first.shape)[0])
                trace = Trace(roots[0])
                for root in roots:
                    trace.add(root)
                self._run(trace, roots, targets[start : start + _MOST_ROOTS])

    def _own(self, array: Array, node: Node) -> None:
        # Ctrl-C can strike at any call. So here and in `_finish` the calls come first, and the
        # assignments that must happen together come last.
        node.owner = owner = _ref(array)
        self._arrays.append(owner)
        if array.node is not None:
            array.node.owner = nobody
        array.node = node

    def _new_node(
        self, form: Form, operands: Sequence[Any], layout: Layout, shape: Shape
    ) -> tuple[Node, bool]:
        """A new node, and whether it reads memory that another library or the host can change.

        Such a node cannot wait, because gk would not see the change.
        """
        backend, active = layout.backend, scope.current.get()
        runner: Runner = backend.queue
        if active is not None:
            runner = scope.runner(backend) if active.recorder else scope.plain(backend)
        if backend.closed:
            backend.check()
        inputs: list[Any] = []
        node = Node(form, inputs, shape, layout, runner)
        shared = varies = False
        constant = None
        for operand in operands:
            if type(operand) is not Array:
                inputs.append(operand)
                continue
            source = operand.node
            if source is not None:
                if source.weight == 1 and source.is_constant:
                    inputs.append(source.inputs[0])
                    constant = len(inputs) - 1
                    continue
                if source.shape == shape and source.axes is None and source.runner is runner:
                    if source.module is None or node.module in (None, source.module):
                        node.module = node.module or source.module
                        node.weight += source.weight
                        source.used = varies = True
                        inputs.append(source)
                        continue
                # Only an element `a[k]` is read-only. It is read in place unless `a` has changed.
                is_element = not source.layout.writable and source.runner is runner
                if is_element and source.inputs[0].block.lazy == READ:
                    operand = source.inputs[0]
                else:
                    self._start(source)
            if operand.block.lazy != READ:
                self._watch(operand.block)
            shared = shared or operand.block.peer is not None
            varies = True
            inputs.append(operand)
        if constant is not None and not varies and form.text != "{0}":
            # Every operand is a constant. Store one, because a loop takes its shape from an array.
            inputs[constant] = operands[constant].stored()
            self._watch(inputs[constant].block)
        while node.weight > MOST_NODES:
            node.weight = len(Trace(node).nodes)
            if node.weight > MOST_NODES:
                unstored = (x for x in inputs if type(x) is Node and x.value is None)
                self._start(max(unstored, key=lambda x: x.weight))
        return node, shared

    def _watch(self, block: Block) -> None:
        """Notes that a new node reads the block. A deferred write to the block must start first."""
        if block.lazy == WRITTEN:
            self._start_write()
        if not block.lazy:
            block.lazy = READ
            self._unaudited += block.size

    # Bounds

    def _pending(self) -> list[Node]:
        """The nodes that arrays stand for, oldest first."""
        nodes = _nodes(self._arrays)
        self._arrays = [node.owner for node in nodes]  # type: ignore[misc]
        return nodes

    def _audit(self) -> None:
        """Starts the oldest work while there is too much, or while it holds too much memory."""
        nodes = self._pending()
        self._totals = [ref for ref in self._totals if _nodes([ref])]
        if len(nodes) > MOST_PENDING:
            self._start_each(nodes[: -MOST_PENDING // 2])
        if self._unaudited > FREELY_HELD:
            self._unaudited = 0
            for node in nodes:
                blocks = {x.block for n in self._pending() for x in Trace(n).leaves}
                sizes = [block.size for block in blocks]
                if sum(sizes) <= max(FREELY_HELD, MOST_HELD * max(sizes, default=0)):
                    break
                if node.value is None and not node.is_constant:
                    self._start_each([node])

    # Starting

    def store(self, array: Array) -> None:
        with self.lock:
            if array.node is not None:
                self._start(array.node)

    def evaluate(self, arrays: Iterable[Array]) -> None:
        with self.lock:
            nodes = list(filter(None, [array.node for array in arrays]))
            for node in (node for node in nodes if node.value is None):
                self._start(node, nodes)
            self._start_write()

    def start(self, *, everything: bool = False, runner: Runner | None = None) -> None:
        if not (self._arrays or self._write or self._launching):
            return
        with self.lock:
            if self._launching:
                return
            if self._write and runner in (None, self._write[0].runner):
                self._start_write()
            nodes = list(filter(lambda node: runner in (None, node.runner), self._pending()))
            if everything and runner is not None:  # a recording ends, so there is no later chance
                for node in nodes:
                    node.tried = False
            self._start_each(node for node in nodes if everything or not node.used)

    def start_before(self, reads: Sequence[Array], writes: Sequence[Array]) -> bool:
        if self._launching == get_ident():
            return False
        blocks = [array.block for array in writes if array.block.lazy]
        if blocks or WRITTEN in [array.block.lazy for array in reads]:
            with self.lock:
                self._release(blocks)
        return True

    def _release(self, blocks: list[Block]) -> None:
        """Starts the deferred assignment, and whatever reads these blocks."""
        self._start_write()
        for block in blocks:
            self._start_readers(block)
            block.lazy = 0

    def make_room(self) -> bool:
        # The caller may hold a lock that the holder of this one is waiting for, so do not wait
        # long.
        try:
            return self.lock.acquire(timeout=1) and self._make_room()
        finally:
            try:  # noqa: SIM105 (Ctrl-C could strike in `suppress`, before the release)
                self.lock.release()
            except RuntimeError:  # it was not acquired
                pass

    def _make_room(self) -> bool:
        if self._launching or scope.recording() or not (self._write or self._pending()):
            return False
        with contextlib.suppress(MemoryError):
            self._start_write()
        for node in self._pending():
            if node.value is None and not (node.used or node.is_constant):
                with contextlib.suppress(MemoryError):
                    self._start(node)
        return True

    def _start_each(self, nodes: Iterable[Node]) -> None:
        """Starts work that nothing needs yet. Each node is tried only once, as it may fail."""
        for node in nodes:
            if node.value is None and not node.tried and not node.layout.backend.closed:
                node.tried = True
                self._start(node)

    def _start_readers(self, block: Block) -> None:
        for node in self._pending():
            if node.value is None and any(x.block is block for x in Trace(node).leaves):
                self._start(node)

    def _start(self, root: Node, wanted: Sequence[Node] = ()) -> None:
        trace = Trace(root)
        if self._write and is_flat(root) and share_work(trace, self._write[0]):
            self._start_write([root, *wanted])
            if root.value is not None:
                return
            trace = Trace(root)
        self._launch(root, trace, wanted, None)

    def _start_write(self, wanted: Sequence[Node] = ()) -> None:
        if self._write is None:
            return
        node, to = write = self._write
        owed = True

        def launch() -> None:
            nonlocal owed
            try:
                self._launch(node, trace, wanted, to)
                owed = False
            except Exception as error:
                # Only a lack of memory is worth another attempt.
                owed = isinstance(error, MemoryError)
                raise

        launching, self._launching, self._write = self._launching, get_ident(), None
        try:
            self._start_readers(to.block)
            trace = Trace(node)
            if to.block in [leaf.block for leaf in trace.leaves]:
                # After an interrupt, nobody could tell whether `x += 1` had started.
                uninterrupted(launch)
            else:
                launch()
        finally:
            self._launching = launching
            if owed:
                self._write = write
            else:
                to.block.lazy = 0

    def _launch(self, root: Node, trace: Trace, wanted: Sequence[Node], to: Array | None) -> None:
        """Runs `root`, with whatever else is best computed in the same loop."""
        roots = [root]
        if is_flat(root) and (wanted or self._totals):
            totals = _nodes(self._totals)
            self._totals = [node.owner for node in totals]  # type: ignore[misc]
            for other in (*wanted, *totals):
                if len(roots) < _MOST_ROOTS and other.value is None and other not in roots:
                    if can_join(roots, other) and (other in wanted or share_work(trace, other)):
                        roots.append(other)
                        trace.add(other)
        if trace.again:
            # Store a value that the user still holds and an earlier launch computed, so that it
            # need not be computed a third time.
            named = [n for n in trace.nodes if n in trace.again and n.owner() is not None]
            if is_flat(root):
                roots += [node for node in named if node not in roots]
            elif named and named[0] is not root:
                self._start(named[0])
                if root.value is None:
                    self._start(root)
                return
        results = self._run(trace, roots, () if to is None else (to,))
        for node, result in zip(roots, results, strict=True):
            if result is not to:
                self._finish(node, result)

    def _run(self, trace: Trace, roots: list[Node], targets: Sequence[Array]) -> list[Array]:
        runner, thread, own = roots[0].runner, roots[0].thread, calling_thread()
        launching, self._launching = self._launching, get_ident()
        try:
            if thread is not own:
                caller.thread = thread
            if scope.current.get() is None and runner is runner.backend.queue:
                results = plans.run(trace, roots, targets)
            else:
                with scope.diverted(runner):
                    results = plans.run(trace, roots, targets)
        finally:
            self._launching = launching
            if thread is not own:
                caller.thread = own
        for node in trace.nodes:
            node.spent = True
        return results

    def _finish(self, node: Node, result: Array) -> None:
        """Gives a node its computed value, and gives that memory to the node's array."""
        array, layout = node.owner(), node.layout.stored
        node.value, node.inputs = result, []
        if node.used:
            result.block.lazy = READ
            self._unaudited += result.block.size
        if array is not None:
            array.block, array.lease = result.block, result.lease
            array.address, array.low, array.high = result.address, result.low, result.high
            array.read_mark, array.write_mark = result.read_mark, result.write_mark
            # Set these last, because other threads take them to mean that the other fields are set.
            array.layout = layout
            array.node = None
            node.value = array


def _nodes(arrays: list[weakref.ref[Array]]) -> list[Node]:
    found = {array.node: None for ref in arrays if (array := ref()) is not None}
    return [node for node in found if node is not None]


backlog = hooks.lazy = Backlog()


def eval(*arrays: Array) -> None:
    """Starts the pending work behind these arrays, and any deferred assignment, without waiting."""
    for array in arrays:
        if not isinstance(array, Array):
            raise TypeError(f"gk.eval takes gk.Arrays, not {type(array).__name__}")
    backlog.evaluate(arrays)


def _after_fork() -> None:
    backlog.lock = Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
