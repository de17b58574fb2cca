"""Finds out which passes and schedules a program reaches, by watching the compiler's functions.

`assert_exact` is for tests that a pass both acts and keeps the results.
"""

import contextlib
from unittest import mock

import gk
import numpy as np
from gk.codegen import lower
from gk.codegen.lowering import offsets, storage
from gk.codegen.lowering.context import Context
from gk.codegen.lowering.facts import Facts
from gk.codegen.middle import checks, unroll
from gk.codegen.planning import planner
from gk.codegen.schedules import one_thread
from gk.codegen.schedules.cpu import chunks
from gk.codegen.schedules.gpu import (
    maps,
    products,
    ragged,
    schedule,
    terms,
    transposes,
    warps,
    wide,
)
from harness import assert_same


def _changed(result, args):
    return all(result != arg for arg in args if isinstance(arg, tuple))


def _taken(result, args):
    return bool(result)


# For each pass: its function's owner and name, and whether a call of it has done anything.
PASSES = {
    "row fusion": (planner, "fuse_rows", _changed),
    "specialise": (lower, "specialise", _changed),
    "general variants": (Facts, "meet", lambda sizes, args: args[0].is_general),
    "copied views": (lower, "copy_small_views", _changed),
    "unroll": (lower, "unroll", _changed),
    "short inner loops": (unroll, "_dissolve", _taken),
    "registers": (lower, "keep_in_registers", _changed),
    "short rows": (offsets, "_is_short_row", _taken),
    "scratch": (storage, "_capped_size", _taken),
    "hoisted checks": (checks, "hoist_ranges", _changed),
    "hoisted counters": (lower, "hoist_counters", _changed),
    "narrow conversions": (lower, "narrow_conversions", _changed),
    "capped counts": (lower, "cap_counts", _changed),
    "combined scatters": (schedule, "combine_scatters", lambda nest, args: nest is not args[1]),
    "quick indices": (maps, "_enter_quickly", _taken),
    "shared checks": (checks, "share_checks", _changed),
    "deferred checks": (checks, "defer_reports", _changed),
    "wide accesses": (wide, "widen", _changed),
    "products": (products, "stage", _taken),
    "transposes": (transposes, "stage", _taken),
    "even terms": (terms._Staging, "even", _taken),
    "staged rows": (terms._Staging, "even", lambda code, args: args[0].split.is_costly),
    "common terms": (terms._Staging, "common", _taken),
    "ragged terms": (terms._Staging, "ragged", _taken),
    "ragged groups": (ragged, "stages", _taken),
    "boxes": (maps, "_box", lambda box, args: max(box) > 1),
    "one thread": (one_thread, "whole", _taken),
    "tiled reductions": (schedule, "_as_one_loop", _taken),
    "bundled warps": (warps, "bundled", lambda stage, args: stage is not args[1]),
    "jam on a GPU": (schedule, "_jammed", _taken),
    "jam on a CPU": (chunks, "_jammed", _taken),
    "transposes on a CPU": (chunks, "_in_squares", _taken),
}


@contextlib.contextmanager
def watching():
    """Gives a set, which gains the name of each pass that does something inside the block.

    It also gains "offers" and a choice's name, when a schedule offers another value of that choice.
    """
    reached, usual_offer = set(), Context.offer

    def offer(context, **changes):
        count = len(context.alternatives)
        usual_offer(context, **changes)
        if len(context.alternatives) > count:
            reached.update(f"offers {name}" for name in changes)

    def watched(name, function, acted):
        def call(*args, **options):
            result = function(*args, **options)
            if acted(result, args):
                reached.add(name)
            return result

        return call

    with contextlib.ExitStack() as stack:
        for name, (owner, attribute, acted) in PASSES.items():
            function = watched(name, getattr(owner, attribute), acted)
            stack.enter_context(mock.patch.object(owner, attribute, function))
        stack.enter_context(mock.patch.object(Context, "offer", offer))
        yield reached


def floats(*shape, dtype=np.float32):
    """Values whose sum depends on its order."""
    return (np.random.default_rng(shape).standard_normal(shape) * 10).astype(dtype)


def outcome(kernel, args, device, view=lambda array: array):
    """The results and the arrays after a call on views of copies, or a failed check's message."""
    args = [gk.asarray(a, device=device, copy=True) if np.ndim(a) else a for a in args]
    try:
        result = kernel(*(view(a) if isinstance(a, gk.Array) else a for a in args))
        device.synchronize()
    except (gk.BoundsError, gk.KernelAssertionError) as error:
        return str(error)
    results = result if isinstance(result, tuple) else () if result is None else (result,)
    return tuple(map(np.asarray, (*results, *args)))


def assert_exact(device, source, calls, *, gpu=(), cpu=(), never=(), **options):
    """Asserts that the kernel `run` does on the device what it does in the interpreter.

    `calls` has the arguments of each call. Together they must reach the passes that are listed for
    the device's schedule, and none of those in `never`. Returns the outcome of each.
    """
    kernel, outcomes = gk.compile(source).run, []
    with watching() as reached:
        for number, args in enumerate(calls):
            outcomes.append(outcome(kernel, args, gk.device("reference"), **options))
            assert_same(outcome(kernel, args, device, **options), outcomes[-1], f"call {number}")
    missed = set(gpu if device._backend.target.schedule == "gpu" else cpu) - reached
    assert not missed, f"it did not reach {missed}, but {reached}"
    assert reached.isdisjoint(never)
    return outcomes
