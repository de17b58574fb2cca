"""Finds the loads of a map that run across memory, as those of `a` do in `b[:, :] = a.T`."""

from __future__ import annotations

from ...dsl import ir
from ..common.footprint import Effects
from ..low import Memory
from ..lowering.axes import slope, unit_steps
from ..lowering.context import Context
from ..middle.values import certain, certain_length, outside


def crosswise(context: Context, nest: ir.Nest) -> tuple[ir.Axis, dict[ir.Load, ir.Expr]]:
    """The outer axis along which most such loads follow memory, and those loads with their offsets.

    There are none unless some other access follows memory along the last axis.
    """
    if not unit_steps(context, nest.body, nest.axes[-1].var):
        return nest.axes[0], {}
    found = ((axis, _along(context, nest, axis)) for axis in nest.axes[:-1])
    return max(found, key=lambda pair: len(pair[1]))


def _along(context: Context, nest: ir.Nest, axis: ir.Axis) -> dict[ir.Load, ir.Expr]:
    """The loads that follow memory along `axis` and not along the last, with their offsets."""
    written = {getattr(memory, "family", None) for memory in Effects.of(nest).writes}
    found = {}
    for stmt in nest.body[: certain_length(nest.body)]:
        for load in certain(stmt):
            if not isinstance(load, ir.Load) or load.guard is not None or load.path:
                continue
            assert isinstance(load.buffer, Memory)
            index = outside(load.index[0], nest.body, context.mutable)
            if index is None or load.buffer.family in written or load.buffer.origin is None:
                continue
            step = slope(context, index, nest.axes[-1].var)
            if slope(context, index, axis.var) in (1, -1) and step and step.constant is None:
                found[load] = index
    return found
