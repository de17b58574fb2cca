"""Running a trace as a kernel call.

There are two levels of cache. The trace's instructions and layouts select a plan: a kernel, and the
views of the arrays that it takes. On a miss the trace is written as text, and the text selects the
kernel. So new lengths need a new plan, but seldom a new kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ...dsl.program import Program
from ...dsl.signature import DefRef, Options
from .. import LIBRARY, cache
from ..arrays import transfer
from ..calls.compiled import Compiled, State
from ..calls.kernel import Kernel
from ..core import scope
from ..core.array import Array
from ..core.layout import dense
from . import kernel_text, windows
from .nodes import Node, Trace

_MOST_PLANS = 4096
_HIDDEN = "_gk_fused"

_plans: dict[tuple[Any, ...], tuple[Callable[..., Any], list[windows.Window]]] = {}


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


def run(trace: Trace, roots: list[Node], targets: Sequence[Array]) -> list[Array]:
    """Computes the roots, and returns an array for each.

    The first roots are written to `targets`. The trace may read a target only if there is just one.
    """
    first = roots[0]
    backend = first.layout.backend
    if not targets:
        if not trace.leaves and len(roots) == 1 and first.is_constant:
            if (constant := _constant(first)) is not None:
                return [constant]
    elif trace.in_the_way(targets[0]):
        value, *others = run(trace, roots, ())
        transfer.move(targets[0], value)
        return [*targets, *others]
    if not first.shape and len(roots) == len(trace.leaves) == 1:
        # A copy of one element needs no new kernel.
        if all(form.text == "{0}" for form, *_ in trace.instructions):
            to = targets[0] if targets else scope.runner(backend).temporary(first.layout.dtype, ())
            transfer.move(to, trace.leaves[0])
            return [to]
    runner, inputs = scope.runner(backend), len(trace.leaves)
    written = list(map(trace.leaf, targets))
    arrays = trace.leaves
    stores, totals, results = [], [], []
    for k, node in enumerate(roots):
        if node.axes is not None:
            totals.append(trace.nodes[node])
        elif k < len(written):
            stores.append((trace.nodes[node], written[k]))
        else:
            stores.append((trace.nodes[node], len(arrays)))
            arrays.append(runner.temporary(node.layout.dtype, node.shape))
    key = (
        *trace.instructions,
        first.shape,
        first.axes,
        *stores,
        *totals,
        *[a.layout for a in arrays],
    )
    blocks = [array.block for array in arrays]
    if len(set(blocks)) < len(blocks) and windows.is_large(first.layout, first.shape):
        key += tuple(
            (blocks.index(block), array.address - block.address, block.size)
            for array, block in zip(arrays, blocks, strict=True)
        )
    plan = _plans.get(key)
    if plan is None:
        reduced = first.axes if first.axes and len(first.axes) < len(first.shape) else ()
        loop = windows.arrange(
            first.shape, reduced, arrays, inputs, written[0] if written else None
        )
        text = kernel_text.write(trace.instructions, loop, stores, totals)
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = _kernel(text, first.module), loop.windows
    kernel, taken = plan
    arguments = []
    for window in taken:
        array = arrays[window.array]
        if array.layout is not window.layout or window.offset:
            array = Array.over(
                window.layout, array.block, array.address + window.offset, array.lease
            )
        arguments.append(array)
    returned = kernel(*arguments, *trace.numbers)
    reductions = iter(returned if len(totals) > 1 else (returned,))
    stored = iter(stores)
    for node in roots:
        if node.axes is None:
            results.append(arrays[next(stored)[1]])
        else:
            total, layout = next(reductions), dense(backend, node.layout.dtype, node.layout.shape)
            results.append(Array.over(layout, total.block, total.address, total.lease))
    results[: len(targets)] = targets
    return results
