"""Running a trace as a kernel call.

There are three levels of cache, each for more calls than the one before:

1. The trace's instructions and its arrays' layouts select a plan: a routine, and the views of the
   arrays (windows) that it takes. A loop along vectors takes them as they are. So its plan is found
   by their kinds, and serves every length. So does that of other loops whose lengths keep changing.
2. The instructions and the outline of the windows select a routine: a kernel, and shortcuts into
   it that skip the checks of a user's call.
3. The trace's text selects the kernel.

One operation on stored arrays is so common that its plan is also found without a trace.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ...dsl.signature import DefRef, Options
from ..arrays import transfer
from ..cache.programs import CachedProgram
from ..calls.compiled import Compiled, State
from ..calls.kernel import Kernel, entrance
from ..core import scope
from ..core.array import Array
from ..core.layout import Shape
from ..core.queue import Runner
from ..launch.explain import unbacked
from ..launch.launcher import CompilingBackend
from . import kernel_text, windows
from .nodes import Instruction, Node, Trace, is_flat
from .shortcuts import Launch, Shortcuts, Signature
from .windows import Window

_MOST_PLANS = 4096
_MOST_MISSES = 32  # see `_missing_plan`
_HIDDEN = "_gk_fused"

Key = tuple[Any, ...]


class _Routine:
    """A trace's kernel. Its first call gives it `shortcuts`, if it can have them."""

    def __init__(self, kernel: Any, signature: Signature) -> None:
        self.kernel, self.signature = kernel, signature
        self.shortcuts: Shortcuts | None = None
        self.is_new = True


class _Plan:
    """A routine and its `windows`, which are None if it takes the arrays themselves."""

    __slots__ = ("alone", "launch", "routine", "windows")

    def __init__(self, routine: _Routine, taken: list[Window] | None) -> None:
        self.routine, self.windows = routine, taken
        self.launch: Launch | None = None
        self.alone: Launch | None = None
        self.take_shortcuts()

    def take_shortcuts(self) -> None:
        if self.routine.shortcuts is not None:
            self.launch, self.alone = self.routine.shortcuts.on(self.windows or ())


_plans: dict[Key, _Plan] = {}
_routines: dict[Key, _Routine] = {}
_misses: dict[Key, int] = {}
# By `key_alone`, the launch of one operation on stored arrays, which then needs no trace.
launches_alone: dict[Key, Launch] = {}


def key_alone(node: Node) -> Key:
    shape = node.shape
    if len(shape) != 1 or shape[0] < 2:
        inputs = [x.layout if type(x) is Array else type(x) for x in node.inputs]
        return node.form, node.layout, node.axes, *inputs
    key: Key = node.form, node.axes
    for x in node.inputs:  # vectors go by their kinds, as in `run`
        if type(x) is not Array:
            key += (type(x),)
        else:
            key += (x.layout.kind if x.layout.shape == shape else x.layout,)
    return key


def _file[T](table: dict[Key, T], key: Key, value: T) -> T:
    if len(table) >= _MOST_PLANS:
        table.clear()
    table[key] = value
    return value


@lru_cache(maxsize=1024)
def _compiled(text: kernel_text.Text, user: State | None) -> Kernel:
    if user is None:
        program = CachedProgram.from_text(text.source, "<array_api>", Options())
        return Kernel(State(Compiled(program)), kernel_text.NAME)
    # The user's file imports the kernel, so that neither sees the other's names.
    theirs = user.compiled.program
    program = CachedProgram.from_text(
        f"{theirs.text}\nfrom {_HIDDEN} import {kernel_text.NAME} as {_HIDDEN}\n",
        theirs.name,
        theirs.options,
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


def _new_plan(
    trace: Trace, roots: list[Node], inputs: int, written: Shape, axes: list[Shape] | None
) -> _Plan:
    """The trace's first `inputs` leaves are read, and those numbered in `written` are targets.

    With the `axes` of the loop that each leaf has, the kernel takes the arrays as they are.
    """
    first, arrays = roots[0], trace.leaves[:]
    stores, totals, fresh = [], [], []
    for k, node in enumerate(roots):
        if node.axes is not None:
            totals.append(trace.nodes[node])
        elif k < len(written):
            stores.append((trace.nodes[node], written[k]))
        else:
            stores.append((trace.nodes[node], len(arrays)))
            fresh.append(node.layout.dtype)
            arrays.append(unbacked(first.layout.backend, fresh[-1], first.shape))
    if axes is not None:
        rank = len(first.shape)
        loop = windows.as_they_are(rank, arrays, axes + [tuple(range(rank))] * len(fresh))
    else:
        reduced = first.axes if first.axes and len(first.axes) < len(first.shape) else ()
        loop = windows.arrange(
            first.shape, reduced, arrays, inputs, written[0] if written else None
        )
    key = (*trace.instructions, *loop.outline, tuple(stores), tuple(totals), written, axes is None)
    routine = _routines.get(key)
    if routine is None:
        text = kernel_text.write(trace.instructions, loop, stores, totals)
        signature = Signature(
            len(trace.leaves), inputs, written, fresh, len(trace.numbers), len(totals)
        )
        routine = _file(_routines, key, _Routine(_kernel(text, first.module), signature))
    return _Plan(routine, loop.windows if axes is None else None)


def _neighbours(arrays: list[Array]) -> Key:
    """Where the arrays lie in their blocks, if any share one: they may be parts of a stencil."""
    blocks = [array.block for array in arrays]
    if len(set(blocks)) == len(blocks):
        return ()
    places = [array.address - array.block.address for array in arrays]
    return *map(blocks.index, blocks), *places, *[block.size for block in blocks]


def _is_sized(trace: Trace, roots: list[Node], inputs: int) -> bool:
    """Whether some array has the loop's shape. A reduction needs one among those that it reads."""
    if all(node.axes is None for node in roots):
        return True
    return any(array.shape == roots[0].shape for array in trace.leaves[:inputs])


def _line_plan(
    key: Key, trace: Trace, roots: list[Node], inputs: int, written: Shape
) -> _Plan | None:
    """The plan for all lengths of a loop along vectors, if it can take its arrays as they are."""
    arrays, shape = trace.leaves, roots[0].shape
    if all(a.shape in (shape, ()) for a in arrays) and _is_sized(trace, roots, inputs):
        axes = [(0,) * array.ndim for array in arrays]
        return _file(_plans, key, _new_plan(trace, roots, inputs, written, axes))
    return None


def _missing_plan(
    key: Key, ends: object, trace: Trace, roots: list[Node], inputs: int, written: Shape
) -> _Plan:
    """The plan for a `key` that has none.

    Slices such as `a[k:, k:]` have new layouts at every turn. If windows have done nothing for many
    in a row, the rest get one plan for all lengths. Its kernel takes no axes of length 1, so the
    trace's leaves are then replaced by views without them.
    """
    first, arrays = roots[0], trace.leaves
    shape = first.shape
    if len(shape) < 2 or 1 in shape or not is_flat(first):
        return _file(_plans, key, _new_plan(trace, roots, inputs, written, None))
    axes = [windows.spanned(array.layout.shape, shape) for array in arrays]
    kinds = [array.layout.kind for array in arrays]
    family = (*trace.instructions, first.layout.backend, len(shape), ends, written, *kinds, *axes)
    if _misses.get(family, 0) >= _MOST_MISSES:
        arrays[:] = map(windows.squeezed, arrays)
        plan = _plans.get(family)
        return plan or _file(_plans, family, _new_plan(trace, roots, inputs, written, axes))
    plan = _new_plan(trace, roots, inputs, written, None)
    taken = plan.windows or ()
    is_plain = max(len(w.axes) for w in taken) == len(shape) and not any(any(w.halo) for w in taken)
    is_plain = is_plain and _is_sized(trace, roots, inputs)
    _file(_misses, family, _misses.get(family, 0) + 1 if is_plain else 0)
    return _file(_plans, key, plan)


def _checked_call(plan: _Plan, runner: Runner, shape: Shape, trace: Trace) -> list[Array]:
    """Does what `plan.launch` does, for any runner. It calls the kernel as a user would."""
    routine, signature = plan.routine, plan.routine.signature
    fresh = [runner.temporary(dtype, shape) for dtype in signature.fresh]
    arguments = arrays = trace.leaves + fresh
    if plan.windows is not None:
        arguments = []
        for window in plan.windows:
            array = arrays[window.array]
            address = array.address + window.offset
            arguments.append(Array.over(window.layout, array.block, address, array.lease))
    if routine.is_new:
        # A user's defs may take structs, and the interpreter keeps its arguments.
        if isinstance(routine.kernel, Kernel) and isinstance(runner.backend, CompilingBackend):
            if way_in := entrance(routine.kernel, [*arguments, *trace.numbers]):
                sources = [window.array for window in plan.windows or ()]
                routine.shortcuts = Shortcuts(way_in, signature, sources, _only(trace, signature))
        routine.is_new = False
    if plan.launch is None:
        plan.take_shortcuts()
    returned = routine.kernel(*arguments, *trace.numbers)
    totals = returned if signature.totals > 1 else [returned] * signature.totals
    return [*(arrays[k] for k in signature.written), *fresh, *totals]


def _only(trace: Trace, signature: Signature) -> Instruction | None:
    """The trace's one instruction, if it makes a new array and has no operand twice."""
    only, *others = trace.instructions
    is_plain = len(only) == 1 + signature.given + signature.numbers
    return only if is_plain and not (others or signature.written) else None


def run_apart(
    runner: Runner, trace: Trace, roots: list[Node], targets: Sequence[Array]
) -> list[Array]:
    """As `run` with one target, for a trace whose iterations read what others write."""
    results = run(runner, trace, roots, ())
    transfer.move(targets[0], results[0])
    return results


def _without_kernel(
    runner: Runner, trace: Trace, root: Node, targets: Sequence[Array]
) -> Array | None:
    """A root that is a constant or a copy of one element, if it needs no kernel of its own."""
    if not trace.leaves:
        return _constant(root) if root.is_constant and not targets else None
    for form, *_ in trace.instructions:
        if form.text != "{0}":
            return None
    to = targets[0] if targets else runner.temporary(root.layout.dtype, ())
    transfer.move(to, trace.leaves[0])
    return to


def run(runner: Runner, trace: Trace, roots: list[Node], targets: Sequence[Array]) -> list[Array]:
    """Computes the roots, and returns an array over each one's value.

    The first roots are written to `targets`. The trace may read a target only in place, and only if
    there is just one.
    """
    first, arrays = roots[0], trace.leaves
    backend, shape, inputs = runner.backend, first.shape, len(arrays)
    if len(roots) == 1:  # so it is the last instruction
        if inputs < 2 and not (shape and inputs):
            if (done := _without_kernel(runner, trace, first, targets)) is not None:
                return [done]
        ends: object = first.axes
        written: Shape = (trace.leaf(targets[0]),) if targets else ()
    else:
        ends = tuple([(trace.nodes[node], node.axes) for node in roots])
        written = tuple(map(trace.leaf, targets))
    plan = None
    near = _neighbours(arrays) if math.prod(shape) >= backend.target.tuned_from else ()
    if len(shape) == 1 and shape[0] > 1 and not near:
        kinds = [a.layout.kind if a.layout.shape == shape else a.layout for a in arrays]
        key = (*trace.instructions, backend, ends, written, *kinds)
        plan = _plans.get(key) or _line_plan(key, trace, roots, inputs, written)
    if plan is None:
        key = (
            *trace.instructions,
            backend,
            ends,
            written,
            shape,
            near,
            *[a.layout for a in arrays],
        )
        plan = _plans.get(key) or _missing_plan(key, ends, trace, roots, inputs, written)

    if plan.launch is None or runner.queue is not runner:
        results = _checked_call(plan, runner, shape, trace)
    else:
        results = plan.launch(runner, shape, arrays, trace.numbers)
        # With no neighbours, its windows suit any addresses.
        if plan.alone is not None and not near and Node not in map(type, first.inputs):
            if (plan.windows is None) == (len(shape) == 1 and shape[0] > 1):  # as `key_alone`
                _file(launches_alone, key_alone(first), plan.alone)
    if len(roots) == 1:
        return results
    count = len(roots) - plan.routine.signature.totals
    stored, totals = iter(results[:count]), iter(results[count:])
    return [next(stored if node.axes is None else totals) for node in roots]
