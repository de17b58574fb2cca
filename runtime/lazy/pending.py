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
viewed or reduced is therefore stored first, unless it is one operation on scalars in a small
loop. At most one assignment is deferred. Pending nodes read
the values from before it, and any later use of its block starts it. cuts.py bounds the size of a
kernel. The limits below bound the number of pending arrays, and the memory that they keep alive.

A block's `lazy` flag is cleared only once the work is in a queue, so that other threads can test
the flag without taking the lock.

Python's overhead is most of what an operation on a small array costs. So the usual path makes few
calls, and where it takes the lock, `with` is written out (see core/locks.py).
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from threading import get_ident
from typing import Any

from ..arrays import transfer
from ..core import hooks, scope
from ..core.array import Array
from ..core.backend import Backend
from ..core.faults import caller, calling_thread
from ..core.layout import Kind, Layout, Shape, dense, intern, pending_form
from ..core.locks import Lock
from ..core.memory import READ, WRITTEN, Block
from ..core.queue import Args, Runner
from ..dtypes import DType
from . import cuts, plans
from .interrupts import uninterrupted
from .nodes import (
    ELSEWHERE,
    NOT_AT_ALL,
    Form,
    Node,
    Reading,
    Trace,
    can_join,
    conversion,
    copy_of,
    is_flat,
    new_node,
    nobody,
    reads,
    share_work,
)
from .windows import is_large

MOST_PENDING = 64  # arrays
_MOST_ROOTS = 6  # of one launch
_HUGE = 256  # bytes, times the elements of a large loop; a smaller copy is taken to find room
_MOST_CUT = 24  # roots of the launch at a cut
# Nodes may hold this many bytes, or this many times the largest block among them.
FREELY_HELD, MOST_HELD = 64 << 20, 6

_new = object.__new__
_ref = weakref.ref
_scope = scope.current.get


@lru_cache(maxsize=4096)
def pending_layout(backend: Backend, dtype: DType, shape: Shape) -> Layout:
    return pending_form(dense(backend, dtype, shape))


@lru_cache(maxsize=256)
def _element_of(kind: Kind, writable: bool) -> tuple[Form, Layout, list[Layout]]:
    """An element's form and layout, and the layout of its view at each misalignment."""
    backend, dtype = kind.backend, kind.dtype
    views = [intern(backend, dtype, (), (), k, writable) for k in range(16)]
    return conversion(dtype, dtype), pending_form(intern(backend, dtype, (), (), 0, False)), views


class Backlog(hooks.LazyWork):
    """All pending work in the process. Its one instance is `backlog`."""

    def __init__(self) -> None:
        self.lock = Lock()
        self._arrays: list[weakref.ref[Array]] = []  # all that may be pending, oldest first
        self._totals: list[weakref.ref[Array]] = []  # those of them that reduce every axis
        # The deferred assignment, its target, and whether pending nodes may read its block.
        self._write: tuple[Node, Array, int] | None = None
        self._launching = 0  # the thread that is launching lazy work, which must not start more
        self._unaudited = 0  # bytes that nodes have begun to keep alive since the last `_audit`
        self._cutter = cuts.Cutter()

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
        lock = self.lock
        try:
            lock.acquire()
            node, shared = self._new_node(form, operands, layout, shape or layout.shape)
            # Ctrl-C can strike at any call. So here, in `_rebind` and in `_finish` the calls come
            # first, and the assignments that must happen together come last.
            node.owner = owner = _ref(array)
            self._arrays.append(owner)
            if axes is not None:
                node.axes, node.joins = axes, None
                if len(axes) == len(node.shape):
                    self._totals.append(owner)
            array.node = node
            if shared:
                self._start_each([node])
            if len(self._arrays) > 2 * MOST_PENDING or self._unaudited > FREELY_HELD:
                self._audit()
        except BaseException:
            lock.abandon()
            raise
        lock.release()
        return array

    def element(self, source: Array, offset: int) -> Array:
        """A pending, read-only copy of the element `offset` bytes in. See elements.py."""
        if source.node is not None:
            source.stored()
        old, block, address = source.layout, source.block, source.address + offset
        form, layout, views = _element_of(old.kind, old.writable)
        view = Array.over(views[address % 16], block, address, source.lease)
        backend = old.backend
        if block.peer is not None or backend.closed or _scope() is not None:
            array = self.record(form, (view,), layout)
        else:  # the same with fewer steps, since a loop over elements does little else
            array, node = _new(Array), new_node(form, (view,), (), layout, backend.queue, 1)
            array.layout, array.node, array.is_scalar = layout, node, True
            node.owner = _ref(array)
            lock = self.lock
            try:
                lock.acquire()
                if block.lazy != READ:
                    self._watch(block)
                self._arrays.append(node.owner)
                if len(self._arrays) > 2 * MOST_PENDING or self._unaudited > FREELY_HELD:
                    self._audit()
            except BaseException:
                lock.abandon()
                raise
            lock.release()
        if old.dtype.names:
            array.origin = view
        return array

    def assign(self, to: Array, value: Array) -> None:
        """`to[...] = value`, for a writable array and a pending value that fits it."""
        with self.lock:
            if self._write is not None:
                self._start_write()
            if len(self._arrays) > 2 * MOST_PENDING or self._unaudited > FREELY_HELD:
                self._audit()
            old, node, shared = to.layout, value.node, False
            if (
                node is not None
                and node.joins is old.backend.queue
                and node.shape == old.shape
                and node.layout.dtype == old.dtype
                and to.node is None is _scope()
                and node.thread is getattr(caller, "thread", None)
            ):
                node.uses += 1  # the assignment needs no node of its own
            else:
                layout = pending_layout(old.backend, old.dtype, old.shape)
                form = conversion(value.layout.dtype, old.dtype)
                node, shared = self._new_node(form, (value,), layout, old.shape)
                if to.node is not None:  # it has no views, so it can simply stand for the new value
                    self._rebind(to, node, shared)
                    return
                if not old.shape and form.text == "{0}" and _moved(to, node.inputs[0]):
                    return
            block = to.block
            is_huge = old.nbytes >= _HUGE * old.backend.target.tuned_from
            if is_huge and block.lazy and Trace(node).reading(to) == ELSEWHERE:
                # The assignment needs a temporary copy. If there is no room for one, it must fail
                # now: once deferred, it would keep its arrays alive and fail at every attempt.
                node.runner.temporary(old.dtype, old.shape)
            self._write = node, to, block.lazy
            block.lazy = WRITTEN
            if shared or block.peer is not None:
                try:
                    self._start_write()
                finally:
                    self._write, block.lazy = None, READ  # it cannot be left for later

    def _rebind(self, array: Array, node: Node, shared: bool) -> None:
        node.owner = owner = _ref(array)
        self._arrays.append(owner)
        array.node.owner = nobody
        array.node = node
        if shared:
            self._start(node)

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
                for root in roots[1:]:
                    trace.add(root)
                self._store(trace, roots, targets[start : start + _MOST_ROOTS])

    def _new_node(
        self, form: Form, operands: Sequence[Any], layout: Layout, shape: Shape
    ) -> tuple[Node, bool]:
        """A new node, and whether it reads memory that another library or the host can change.

        Such a node cannot wait, because gk would not see the change.
        """
        backend, active = layout.backend, _scope()
        runner: Runner = backend.queue
        if active is not None:
            runner = scope.runner(backend) if active.recorder else scope.plain(backend)
        if backend.closed:
            backend.check()
        inputs, module, weight = [], form.module, 1
        shared = varies = False
        constant = None
        for operand in operands:
            if type(operand) is not Array:
                inputs.append(operand)
                continue
            if (source := operand.node) is not None:
                if source.joins is runner and (source.shape == shape or _is_cheap(source, shape)):
                    weight += source.weight
                    source.uses += 1
                    varies = True
                    inputs.append(source)
                    continue
                if source.runner is runner and not source.layout.writable:
                    # Only an element `a[k]` is read-only. It is read in place, unless a deferred
                    # assignment is about to change `a`.
                    if source.inputs[0].block.lazy == READ:
                        operand, source = source.inputs[0], None
                elif source.weight == 1 and source.is_constant:
                    constant = len(inputs)
                    inputs.append(source.inputs[0])
                    continue
                if source is not None:
                    if source.shape == shape and source.axes is None and source.runner is runner:
                        if source.module is None or module in (None, source.module):
                            module = module or source.module
                            weight += source.weight
                            source.uses += 1
                            varies = True
                            inputs.append(source)
                            continue
                    self._start(source)
            block = operand.block
            if block.lazy != READ:
                self._watch(block)
            if block.peer is not None:
                shared = True
            varies = True
            inputs.append(operand)
        if constant is not None and not varies and form.text != "{0}":
            # Every operand is a constant. Store one, because a loop takes its shape from an array.
            inputs[constant] = operands[constant].stored()
            self._watch(inputs[constant].block)
        node = new_node(form, inputs, shape, layout, runner, weight)
        if module is not None:
            node.module = module
        elif varies and layout.writable:
            node.joins = runner
        cutter = self._cutter
        cutter.recent.append(form)
        if (weight > cuts.MOST_NODES or form in cutter.forms) and cutter.must_cut(node):
            self._cut(node)
        return node, shared

    def _cut(self, node: Node) -> None:
        """Starts the work under a new node, as cuts.py describes."""
        trace, pending = Trace(node), self._pending()
        # On large arrays each store is a pass over memory. So leave out a value that has been used
        # just once, which is most likely a step of a formula and not the state of a loop.
        skipped = 1 if is_large(node.layout, node.shape) else None
        held = [
            other
            for other in pending
            if other.axes is None
            and can_join([node], other)
            and (other.uses != skipped or any(item is other for item in node.inputs))
            and share_work(trace, other)
        ]
        for start in range(0, len(held), _MOST_CUT):
            if roots := [each for each in held[start : start + _MOST_CUT] if each.value is None]:
                trace = Trace(roots[0])
                for root in roots:
                    if root not in trace.nodes:
                        trace.add(root)
                self._store(trace, roots)
        while self._cutter.weigh(node, 0) > cuts.MOST_NODES:
            unstored = (x for x in node.inputs if type(x) is Node and x.value is None)
            self._start(max(unstored, key=lambda x: x.weight))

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

    def evaluate(self, arrays: Sequence[Array]) -> None:
        lock = self.lock
        try:
            lock.acquire()
            if len(arrays) != 1:
                self._start_together([array.node for array in arrays if array.node is not None])
            elif (node := arrays[0].node) is not None:
                self._start(node)
            if self._write is not None:
                self._start_write()
        except BaseException:
            lock.abandon()
            raise
        lock.release()

    def _start_together(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node.value is None:
                self._start(node, nodes)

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
            self._start_each(node for node in nodes if everything or not node.uses)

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
            if node.value is None and not (node.uses or node.is_constant):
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
        seen: set[Node] = set()
        for node in self._pending():
            if node.value is None and reads(node, block, seen):
                self._start(node)

    def _start(self, root: Node, wanted: Sequence[Node] = ()) -> None:
        totals = self._totals
        if totals and totals[-1] is root.owner:
            totals.pop()
        if root.weight == 1 and not root.uses and not wanted:  # so it shares no work
            queue = root.layout.backend.queue
            launch = plans.launches_alone.get(plans.key_alone(root))
            is_own = root.thread is getattr(caller, "thread", None)
            if launch and is_own and root.runner is queue and _scope() is None:
                launching = self._launching
                try:
                    self._launching = get_ident()
                    (result,) = launch(queue, root.shape, root.inputs)
                finally:
                    self._launching = launching
                self._finish(root, result)
                return
        trace = Trace(root)
        if self._write is None:
            if not (wanted or trace.repeats or totals):
                self._store(trace, [root])
                return
        elif (root.uses or root.weight > 1) and is_flat(root) and share_work(trace, self._write[0]):
            self._start_write([root, *wanted])
            if root.value is not None:
                return
            trace = Trace(root)
        self._launch(root, trace, wanted, None, NOT_AT_ALL)

    def _start_write(self, wanted: Sequence[Node] = ()) -> None:
        write = self._write
        if write is None:
            return
        node, to, is_read = write
        owed = True

        def launch() -> None:
            nonlocal owed
            try:
                self._launch(node, trace, wanted, to, reading)
                owed = False
            except Exception as error:
                # Only a lack of memory is worth another attempt.
                owed = isinstance(error, MemoryError)
                raise

        own, launching = get_ident(), self._launching
        self._launching, self._write = own, None
        try:
            if is_read:
                self._start_readers(to.block)
            if node.value is not None or node.uses > 1 or node.owner() is not None:
                node = copy_of(node)  # the value may also be stored in memory of its own
            trace = Trace(node)
            if reading := trace.reading(to):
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

    def _launch(
        self, root: Node, trace: Trace, wanted: Sequence[Node], to: Array | None, reading: Reading
    ) -> None:
        """Runs `root`, with whatever else is best computed in the same loop."""
        roots = [root]
        if (wanted or self._totals) and is_flat(root):
            totals = [node for node in _nodes(self._totals) if node is not root]
            self._totals = [node.owner for node in totals]  # type: ignore[misc]
            for other in (*wanted, *totals):
                if len(roots) < _MOST_ROOTS and other.value is None and other not in roots:
                    if can_join(roots, other) and (other in wanted or share_work(trace, other)):
                        roots.append(other)
                        if other not in trace.nodes:
                            trace.add(other)
        if trace.repeats:
            # Store a value that the user still holds and an earlier launch computed, so that it
            # need not be computed a third time.
            again = [node for node in trace.repeated() if node.shape == root.shape]
            named = [node for node in again if node.owner() is not None]
            if is_flat(root):
                roots += [node for node in named if node not in roots]
            elif named and named[0] is not root:
                self._start(named[0])
                if root.value is None:
                    self._start(root)
                return
        self._store(trace, roots, () if to is None else (to,), reading == ELSEWHERE)

    def _store(
        self, trace: Trace, roots: list[Node], targets: Sequence[Array] = (), apart: bool = False
    ) -> None:
        """Launches a trace. Its first roots go to `targets`, and the others get their own memory.

        With `apart`, the target's new value is computed in a temporary array and then copied.
        """
        first, launching = roots[0], self._launching
        runner, run = first.runner, plans.run_apart if apart else plans.run
        own = getattr(caller, "thread", None)
        try:
            self._launching = get_ident()
            if runner is runner.backend.queue and _scope() is None and first.thread is own:
                results = run(runner, trace, roots, targets)
            else:
                results = _as_recorded(first, run, (trace, roots, targets))
        finally:
            self._launching = launching
        for node in trace.nodes:
            node.spent = True
        if len(roots) > 1:
            for k in range(len(targets), len(roots)):
                self._finish(roots[k], results[k])
        elif not targets:
            self._finish(first, results[0])

    def _finish(self, node: Node, result: Array) -> None:
        """Gives a node its computed value, and gives that memory to the node's array."""
        array, layout = node.owner(), node.layout.stored
        node.value, node.inputs = result, ()
        if node.uses:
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


def _is_cheap(scalar: Node, shape: Shape) -> bool:
    """Whether a node is one operation on scalars, which costs a small loop less than a launch."""
    return not (scalar.shape or scalar.uses or scalar.weight > 1 or is_large(scalar.layout, shape))


def _moved(to: Array, source: Any) -> bool:
    """Copies one stored element at once, unless elements of the same array might be pending."""
    if type(source) is not Array:
        return False
    if source.block is not to.block:
        transfer.move(to, source)
    return source.block is not to.block or source.address == to.address


def _as_recorded(node: Node, run: Callable[..., list[Array]], args: Args) -> list[Array]:
    """Calls `run` with the runner that the node was recorded for, and on behalf of its thread."""
    own = calling_thread()
    try:
        caller.thread = node.thread
        with scope.diverted(node.runner):
            return run(scope.runner(node.runner.backend), *args)
    finally:
        caller.thread = own


def _nodes(arrays: list[weakref.ref[Array]]) -> list[Node]:
    """The nodes that these arrays stand for. An array that was assigned to is listed again."""
    found: dict[Node, None] = {}
    for ref in arrays:
        if (array := ref()) is not None and array.node is not None:
            found[array.node] = None
    return [*found]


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
