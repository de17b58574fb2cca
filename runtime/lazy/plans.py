"""Running a trace as a kernel call.

There are three levels of cache, each for more calls than the one before:

1. The trace's instructions and its arrays' layouts select a plan: a routine, and the views of the
   arrays (windows) that it takes. A loop along vectors takes them as they are. So its plan is found
   by their kinds, and serves every length.
2. The instructions and the outline of the windows select a routine: a kernel, and a way into it
   that skips the checks of a user's call.
3. The trace's text selects the kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ...dsl.program import Program
from ...dsl.signature import DefRef, Options
from .. import LIBRARY, cache
from ..arrays import transfer
from ..calls.call import device_results
from ..calls.compiled import Compiled, State
from ..calls.dispatch import Entrance
from ..calls.kernel import Kernel, entrance
from ..core import scope
from ..core.array import Array
from ..core.queue import Runner
from ..launch.launcher import CompilingBackend
from . import kernel_text, windows
from .nodes import Node, Trace

_MOST_PLANS = 4096
_HIDDEN = "_gk_fused"

Key = tuple[Any, ...]
Stores = tuple[tuple[int, int], ...]


class _Routine:
    """A trace's kernel. It gets an `entrance` once it has been called, if it can have one."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self.entrance: Entrance | None = None
        self.is_new = True


class _Plan:
    """A routine and its `windows`, which are None if it takes the arrays themselves.

    A launch on a queue reads only its arguments' layouts, blocks and addresses, and keeps none. So
    it is given the same `stand_ins` each time, which are pointed at that launch's arrays. The
    backlog's lock keeps other threads from them.
    """

    __slots__ = ("aims", "routine", "stand_ins", "windows")

    def __init__(self, routine: _Routine, taken: list[windows.Window] | None) -> None:
        self.routine, self.windows = routine, taken
        self.stand_ins: list[Any] = []
        self.aims: list[tuple[Any, int, int]] = []  # a stand-in, its array's number, and its offset
        for window in taken or ():
            stand_in = object.__new__(Array)
            stand_in.layout, stand_in.node, stand_in.lease = window.layout, None, None
            self.stand_ins.append(stand_in)
            self.aims.append((stand_in, window.array, window.offset))


_plans: dict[Key, _Plan] = {}
_routines: dict[Key, _Routine] = {}


@lru_cache(maxsize=1024)
def _compiled(text: kernel_text.Text, user: State | None) -> Kernel:
    if user is None:
        program = Program.from_text(text.source, "<array_api>", Options(), LIBRARY, cache.folder())
        return Kernel(State(Compiled(program)), kernel_text.NAME)
    # The user's file imports the kernel, so that neither sees the other's names.
    theirs = user.compiled.program
    program = Program.from_text(
        f"{theirs.text}\nfrom {_HIDDEN} import {kernel_text.NAME} as {_HIDDEN}\n",
        theirs.name,
        theirs.options,
        LIBRARY,
        cache.folder(),
        files={**theirs.files, f"{_HIDDEN}.gk": text.source},
        checked=True,
    )
    state = State(Compiled(program), sanitize=user.sanitize)
    state.uniforms = user.uniforms
    return Kernel(state, _HIDDEN)


def _kernel(text: kernel_text.Text, user: State | None) -> Any:
    if not text.defs:
        return _compiled(text, None)
    defs = (DefRef(item) if isinstance(item, str) else item for item in text.defs)
    return partial(_compiled(text, user), *defs)


def _constant(node: Node) -> Array | None:
    """An array of one value, if making it takes no kernel."""
    layout = node.layout
    with np.errstate(all="ignore"):
        element = np.array(node.inputs[0], layout.dtype)
    if not any(element.tobytes()):
        array = transfer.allocate(layout.backend, layout.dtype, layout.shape)
        transfer.clear(array)
        return array
    if layout.nbytes == element.nbytes and not scope.recording():
        return scope.runner(layout.backend).constant(element.reshape(layout.shape))
    return None


def _routine(
    trace: Trace, first: Node, loop: windows.Loop, stores: Stores, totals: tuple[int, ...]
) -> _Routine:
    key = (*trace.instructions, stores, totals, *loop.outline)
    routine = _routines.get(key)
    if routine is None:
        text = kernel_text.write(trace.instructions, loop, stores, totals)
        if len(_routines) >= _MOST_PLANS:
            _routines.clear()
        routine = _routines[key] = _Routine(_kernel(text, first.module))
    return routine


def _remember(key: Key, plan: _Plan) -> _Plan:
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    _plans[key] = plan
    return plan


def _line_plan(
    trace: Trace, first: Node, stores: Stores, totals: tuple[int, ...], inputs: int
) -> _Plan | None:
    """The plan for all lengths of a loop along vectors. None if this loop needs windows."""
    arrays, shape = trace.leaves, first.shape
    kinds = []
    for array in arrays:
        layout = array.layout
        if layout.shape != shape and layout.shape:
            return None
        kinds.append(layout.kind)
    if shape[0] >= layout.backend.target.tuned_from:
        if len({array.block for array in arrays}) < len(arrays):  # it may be a stencil
            return None
    key = (*trace.instructions, stores, totals, *kinds)
    plan = _plans.get(key)
    if plan is None and any(array.ndim for array in arrays[: inputs if totals else None]):
        routine = _routine(trace, first, windows.line(arrays), stores, totals)
        return _remember(key, _Plan(routine, None))
    return plan


def _window_plan(
    key: Key,
    trace: Trace,
    first: Node,
    stores: Stores,
    totals: tuple[int, ...],
    inputs: int,
    targets: Sequence[Array],
) -> _Plan:
    """The plan that `key` alone did not find."""
    arrays, shape = trace.leaves, first.shape
    if windows.is_large(first.layout, shape):
        # Which arrays are neighbours matters too. So no large plan is filed under `key` alone.
        blocks = [array.block for array in arrays]
        key += tuple(
            [
                (blocks.index(block), array.address - block.address, block.size)
                if blocks.count(block) > 1
                else None
                for array, block in zip(arrays, blocks, strict=True)
            ]
        )
        if plan := _plans.get(key):
            return plan
    reduced = first.axes if first.axes and len(first.axes) < len(shape) else ()
    loop = windows.arrange(shape, reduced, arrays, inputs, stores[0][1] if targets else None)
    return _remember(key, _Plan(_routine(trace, first, loop, stores, totals), loop.windows))


def _checked_call(plan: _Plan, trace: Trace) -> Any:
    """Calls the kernel as a user would, on real views."""
    arguments = arrays = trace.leaves
    if plan.windows is not None:
        arguments = []
        for window in plan.windows:
            array = arrays[window.array]
            address = array.address + window.offset
            arguments.append(Array.over(window.layout, array.block, address, array.lease))
    routine = plan.routine
    if routine.is_new:
        # A user's defs may take structs, and the interpreter keeps its arguments.
        is_plain = isinstance(routine.kernel, Kernel)
        if is_plain and isinstance(arrays[0].layout.backend, CompilingBackend):
            routine.entrance = entrance(routine.kernel, [*arguments, *trace.numbers])
        routine.is_new = False
    return routine.kernel(*arguments, *trace.numbers)


def run_apart(
    runner: Runner, trace: Trace, roots: list[Node], targets: Sequence[Array]
) -> list[Array]:
    """As `run` with one target, for a trace whose iterations read what others write."""
    results = run(runner, trace, roots, ())
    transfer.move(targets[0], results[0])
    return results


def run(runner: Runner, trace: Trace, roots: list[Node], targets: Sequence[Array]) -> list[Array]:
    """Computes the roots, and returns an array over each one's value.

    The first roots are written to `targets`. The trace may read a target only in place, and only if
    there is just one.
    """
    first, arrays = roots[0], trace.leaves
    shape, inputs = first.shape, len(arrays)
    if inputs < 2 and len(roots) == 1:
        if not inputs:
            if not targets and first.is_constant and (constant := _constant(first)) is not None:
                return [constant]
        elif not shape and all(form.text == "{0}" for form, *_ in trace.instructions):
            # A copy of one element needs no new kernel.
            to = targets[0] if targets else runner.temporary(first.layout.dtype, ())
            transfer.move(to, arrays[0])
            return [to]
    reads, writes = arrays[:], [*targets]
    stores: Stores = ()
    totals: tuple[int, ...] = ()
    for node in roots:
        if node.axes is not None:
            totals += (trace.nodes[node],)
        elif len(stores) < len(targets):
            stores += ((trace.nodes[node], trace.leaf(targets[len(stores)])),)
        else:
            stores += ((trace.nodes[node], len(arrays)),)
            array = runner.temporary(node.layout.dtype, shape)
            arrays.append(array)
            writes.append(array)

    plan = None
    if len(shape) == 1 and shape[0] > 1:
        plan = _line_plan(trace, first, stores, totals, inputs)
    if plan is None:
        key = (*trace.instructions, shape, first.axes, stores, totals, *[a.layout for a in arrays])
        plan = _plans.get(key) or _window_plan(key, trace, first, stores, totals, inputs, targets)

    way_in = plan.routine.entrance
    if way_in is None or runner.queue is not runner:
        returned = _checked_call(plan, trace)
    else:
        aims = plan.aims
        try:
            for stand_in, k, offset in aims:
                array = arrays[k]
                stand_in.block, stand_in.address = array.block, array.address + offset
            arguments: Sequence[Any] = plan.stand_ins or arrays
            if trace.numbers:
                arguments = way_in.inputs((), *arguments, *trace.numbers)
            returned, causes = runner.using(reads, writes, way_in.program, (runner, *arguments))
        finally:
            for stand_in in plan.stand_ins:
                stand_in.block = None  # a block keeps another library's array alive
        if totals:
            returned = device_results(way_in.kernel, runner, (), returned, causes)
    if not totals:
        return writes
    reductions, stored = iter(returned if len(totals) > 1 else (returned,)), iter(writes)
    return [next(stored if node.axes is None else reductions) for node in roots]
