"""The passes that turn a site into source, in their order.

`lower_into` is the list. `gk dump --after PASS` shows what most of the passes leave.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Protocol

from ..dsl import ir
from ..dsl.ir import build, walk
from ..dsl.ir.poly import Poly
from ..dsl.signature import Math
from ..dsl.types import I64
from . import low
from .c.names import ascii_name
from .c.printer import Printer
from .choices import Choices
from .common import folds, scatters
from .common.footprint import can_report, has_long_loop, inner_nests, prints
from .common.simplify import clean, map_functions, simplify
from .lowering import axes, failures, features, frames, intel_guards, offsets, serial_nests, storage
from .lowering.arguments import lay_out
from .lowering.context import Context, Stage
from .lowering.facts import Facts
from .lowering.invariants import verify_site
from .lowering.prove import prove
from .middle import checks
from .middle.conversions import narrow_conversions
from .middle.counters import hoist_counters
from .middle.registers import keep_in_registers
from .middle.runaways import cap_counts
from .middle.specialise import specialise
from .middle.unroll import unroll
from .middle.views import copy_small_views
from .plan import Entry, Sample, Site, Value, Variant
from .schedules import forms
from .schedules.cpu import chunks, vectors
from .schedules.gpu import groups, ragged, warps, wide
from .schedules.gpu import schedule as gpu
from .target import Target

# A callback that gets the name of a pass, the name of a site or an entry point, and the code that
# the pass has made of it.
After = Callable[[str, str, ir.Block], None]


class Reader(Protocol):
    """Writes the comments in source that is meant for people, as that of `gk dump` is."""

    def describe(self, expr: ir.Expr) -> str: ...

    def remarks(self, variant: Variant) -> list[str]: ...


def lower(
    site: Site, target: Target, math: Math, sample: Sample, choices: Choices | None = None
) -> Variant:
    """The variant of `site` for launches like `sample`, by default with the usual choices."""
    printer = Printer(target, math, choices, directives=True)
    variant = lower_into(printer, site, sample)
    return replace(variant, source=printer.source())


def lower_into(
    printer: Printer,
    site: Site,
    sample: Sample,
    reader: Reader | None = None,
    after: After = lambda done, name, body: None,
) -> Variant:
    """Adds a site's entry points to the printer's file, which may hold other sites too.

    The variant that it returns has an empty `source`.
    """
    dialect = printer.unit.dialect
    context = Context(site, printer.target, printer.choices, Facts(site.scalars, sample))
    bytewise = {buffer for buffer in site.buffers if offsets.is_bytewise(context, buffer)}
    _finish(context, "cut", site.body)
    body = specialise(context, site.body)
    _finish(context, "specialise", body, after)
    _size_up(context, body, bytewise)
    body = unroll(context, copy_small_views(context, body))
    _finish(context, "unroll", body, after)
    body = narrow_conversions(context, offsets.join_unravelled(context, body))
    body = _prove(context, cap_counts(context, body))
    _finish(context, "prove", body, after)
    body = scatters.make_plain(
        body, context.site.overlapping, lambda slope: _is_nonzero(context, slope)
    )
    body = features.fit(context, body, printer.math)
    body = forms.keep_sequel(serial_nests.to_loops(body, context.facts))
    body = _with_failures(body)
    _finish(context, "failures", body, after)
    context.learn(body)
    stages = _schedule(context, body, bytewise, after)

    # A profiler charges the code that the schedule adds to the line of the user's loop.
    loop_first = (*inner_nests(site.body), *site.body)
    span = next((stmt.span for stmt in loop_first if stmt.span), None)
    entries = []
    for stage in stages:
        name = printer.unit.reserve(f"kernel_{ascii_name(site.name)}{stage.suffix}")
        code = clean(stage.body)
        _finish(context, "schedule", code)
        code = _for_the_driver(context, frames.fit(context, _polish(context, code)), printer)
        _finish(context, "schedule", code)
        after("schedule", name, code)
        point, arguments = lay_out(context, name, stage.threads, code, offsets=dialect.offsets)
        after("arguments", name, point.body)
        grid = (*stage.grid, build.index(1), build.index(1))[:3]
        x, y, z = (context.facts.on_host(low.to(count, I64)) for count in grid)
        entry = Entry(name, arguments, (), stage.threads, (x, y, z), storage.extra_bytes(code))
        entries.append((replace(point, resident=stage.resident), entry))
    variant = Variant(
        "",
        context.facts.guard,
        tuple(entry for _, entry in entries),
        _scratch(context, stages),
        prints=prints(body),
        notes=tuple(dict.fromkeys(context.notes)),
        pinned=context.facts.pinned,
        alternatives=tuple(context.alternatives),
    )
    named = []
    for k, (point, entry) in enumerate(entries):
        remarks = reader.remarks(variant) if reader and k == 0 else []
        values = [argument.expr for argument in entry.arguments if isinstance(argument, Value)]
        meanings = (
            dict(zip(point.values, map(reader.describe, values), strict=True)) if reader else {}
        )
        names = printer.entry(point, span, remarks, meanings)
        named.append(replace(entry, argument_names=tuple(names)))
    return replace(variant, entries=tuple(named), failures=tuple(printer.failures))


def _finish(
    context: Context,
    done: str,
    body: ir.Block,
    after: After | None = None,
    unbound: Iterable[ir.Var] = (),
) -> None:
    """Verifies what the pass named `done` has made, and hands it to `after`.

    `unbound` lists the variables that the code uses, but that only a later pass will bind.
    """
    verify_site(done, context.site, body, (*context.facts.params, *unbound))
    if after:
        after(done, context.site.name, body)


def _size_up(context: Context, body: ir.Block, bytewise: set[ir.Buffer]) -> None:
    """Decides whether 32-bit indices will do, and whether there is enough work to tune for."""
    facts, target = context.facts, context.target
    small = [offsets.is_small(context, b, b in bytewise) for b in context.site.buffers]
    nests = inner_nests(body)
    work: list[ir.Expr] = []
    for nest in nests:
        counts = [axis.count for axis in nest.axes + nests[0].axes * (nest is not nests[0])]
        if all(facts.is_host(axis.count) for axis in nest.axes):
            small.append(low.compare("lt", context.total(nest.axes, I64), target.index_limit))
        if all(map(facts.is_host, counts)):
            work.append(low.mul(build.index(1), *counts))
    context.small = facts.ask_all(small)
    if nests and len(work) == len(nests) and not has_long_loop(nests[-1].body):
        context.tuned = facts.at_least(low.add(*work), target.tuned_from)


def _is_nonzero(context: Context, slope: Poly) -> bool:
    """Whether a subscript with this slope differs between any two iterations, with no wrapping."""
    size = build.op("abs", slope.expr())
    return context.facts.ask_all([build.op("gt", size, 0), build.op("lt", size, 2**31)])


def _prove(context: Context, body: ir.Block) -> ir.Block:
    """Proves the site. Each function that it calls is proved too, with no facts about a launch."""

    def run(block: ir.Block, facts: Facts) -> ir.Block:
        overlapping = context.site.overlapping
        limit = context.target.index_limit if context.small else None
        return simplify(prove(block, facts, overlapping, narrow=context.narrow, index_limit=limit))

    body = map_functions(body, lambda block: run(simplify(block), Facts((), Sample())))
    return run(body, context.facts)


def _with_failures(body: ir.Block) -> ir.Block:
    if not can_report(body):
        return body
    return failures.lower_checks(map_functions(body, failures.lower_checks))


def _schedule(
    context: Context, body: ir.Block, bytewise: set[ir.Buffer], after: After
) -> list[Stage]:
    """Places the arrays, arranges the axes, and deals the iterations out to threads."""
    on_gpu = context.target.schedule == "gpu"
    nest = forms.split(body)[1]
    by_rows = forms.as_rows(context, body) is not None
    group = nest if on_gpu and nest and not by_rows and folds.is_group(nest) else None
    threads = groups.choose_threads(context, group) if group else 1

    placed = storage.place(context, body, bytewise, group, threads)
    body = placed.body
    _finish(context, "storage", body, after, placed.turns.values())
    context.learn(body)
    if not placed.turns:
        body = keep_in_registers(context, body)
        _finish(context, "registers", body, after)
        context.learn(body)

    def arrange(node: Any) -> Any:
        if not isinstance(node, ir.Nest) or (node.axes and node.axes[0].var in placed.turns):
            return node
        return axes.arrange(context, node, reorder=not folds.is_group(node))

    body = walk.rewrite(body, arrange)
    _finish(context, "axes", body, after, placed.turns.values())
    if on_gpu:
        body = gpu.in_one_thread(context, body, by_rows)
    before, nest, sequel = forms.split(body)
    rows = forms.as_rows(context, body) if by_rows else None
    if nest is None:
        return [Stage("", body, 1, (build.index(1),))]
    if rows:
        return (gpu.reduce_stages if on_gpu else chunks.reduce_stages)(context, rows)
    assert not sequel
    if on_gpu and by_rows and inner_nests(nest.body):
        # A third level has become loops over a thread's own arrays, which only groups can run.
        group, threads = nest, groups.choose_threads(context, nest)
    if group:
        return ragged.stages(context, before, nest) or [
            warps.bundled(context, groups.stage(context, before, nest, threads, placed.turns))
        ]
    return [(gpu.map_stage if on_gpu else chunks.map_stage)(context, before, nest)]


def _polish(context: Context, body: ir.Block) -> ir.Block:
    """The passes that need to see all that one thread does."""
    new = checks.share_checks(hoist_counters(context, checks.hoist_ranges(context, body)))
    if context.target.schedule == "gpu":
        new = checks.defer_reports(context, wide.widen(context, new))
    return clean(new) if new != body else body


def _for_the_driver(context: Context, body: ir.Block, printer: Printer) -> ir.Block:
    """Does what CPU drivers' own compilers do badly, and stops what they do wrongly."""

    def everywhere(change: Callable[[ir.Block], ir.Block]) -> ir.Block:
        return change(map_functions(body, change))

    target = context.target
    if target.rewrites_unsafely and intel_guards.has_both_angles(body):
        body = everywhere(intel_guards.hide_angles)
    if target.schedule == "cpu" and printer.unit.dialect.vectors:
        body = vectors.vectorise(context, body)
        if not target.vector_math_agrees:
            body = everywhere(vectors.match_functions)
    if target.rewrites_unsafely:
        body = everywhere(intel_guards.hide_divisors)
        if printer.math != "fast":
            body = everywhere(intel_guards.pin_order)
    return body


def _scratch(context: Context, stages: list[Stage]) -> tuple[tuple[ir.Buffer, ir.Expr], ...]:
    """Each scratch buffer with its length. A slotted one has room for the largest stage."""
    lengths = list(context.scratch)
    for slotted in context.slotted:
        slots: ir.Expr = build.index(1)
        for stage in stages:
            users = low.mul(low.to(stage.grid[0], I64), stage.threads if slotted.per_thread else 1)
            slots = low.compare("max", slots, users)
        lengths.append((slotted.memory, low.mul(slots, slotted.size)))
    return tuple(
        (memory.origin, context.facts.on_host(low.to(length, I64)))
        for memory, length in lengths
        if memory.origin
    )
