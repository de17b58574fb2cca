"""Decides what happens when iterations of a parallel loop may update the same element.

The update becomes atomic if it can. Otherwise the kernel is refused, if a trial run shows that two
iterations meet.
"""

from __future__ import annotations

from dataclasses import replace

from .. import ir
from ..analysis.ownership import Sharing, doubtful_loops
from ..analysis.races import check_races, collisions
from ..errors import Diagnostic
from ..passes import atomics
from .refusals import Refusal

_IF_APART = (
    "if no two iterations meet, read it into a variable first, and store in a second statement"
)


def settle(kernel: ir.Kernel, *, reproducible: bool) -> ir.Kernel:
    """Makes updates of shared scalars atomic, and refuses a kernel that is sure to race."""
    if not (loops := doubtful_loops(kernel.body)):
        return kernel
    atomic = _with_updates(kernel, loops, reproducible)
    loops = loops if atomic is kernel else doubtful_loops(atomic.body)
    if races := check_races(atomic, loops):
        raise Refusal(*races)
    return atomic if reproducible else _with_split_updates(atomic, loops)


def _with_updates(kernel: ir.Kernel, loops: list[Sharing], reproducible: bool) -> ir.Kernel:
    """Makes updates such as `a[k] = f(a[k])` atomic.

    An update that cannot be made atomic is an error if iterations may meet, and else stays plain.
    """
    rows = {write.span: _coupled(write, "row") for write in atomics.row_updates(loops)}
    if rows and (met := collisions(kernel, rows.keys(), with_reads=True)):
        raise Refusal(*(rows[span] for span in rows if span in met))
    atomic, coupled = atomics.within_statements(kernel, loops)
    problems = {store.span: _coupled(store, "element") for store in coupled}
    if reproducible:
        problems |= {update.span: _unordered(update) for update in atomics.order_dependent(atomic)}
    if not problems:
        return atomic
    if met := collisions(kernel, problems.keys()):
        raise Refusal(*(problems[span] for span in problems if span in met))
    return atomics.within_statements(kernel, loops, but=problems.keys())[0]


def _with_split_updates(kernel: ir.Kernel, loops: list[Sharing]) -> ir.Kernel:
    """Makes one atomic update of a read and a later store, if iterations may meet there.

    Such code is a race, and the sanitizer reports it from `as_written`. But no update need be lost.
    """
    joined, spans = atomics.across_statements(kernel, loops)
    if spans and (apart := spans - collisions(kernel, spans)):
        joined, _ = atomics.across_statements(kernel, loops, but=apart)
    return kernel if joined is kernel else replace(joined, as_written=kernel)


def _coupled(store: ir.Store | ir.Scatter, what: str) -> Diagnostic:
    assert store.span is not None
    message = (
        f"iterations may update the same {what} of `{store.buffer.name}` here, and that cannot be "
        "atomic, as its new parts depend on each other's old values"
    )
    return Diagnostic(store.span, message, f"update one real scalar at a time; or, {_IF_APART}")


def _unordered(update: ir.Update) -> Diagnostic:
    assert update.span is not None
    message = (
        f"iterations may update the same element of `{update.buffer.name}` here, and the result "
        'may depend on their order, so math="reproducible" refuses it'
    )
    help = f"use `+=`, `min`, `max` or a bitwise operator; or, {_IF_APART}"
    return Diagnostic(update.span, message, help)
