"""Writes the Python that launches one variant as quickly as it can be done.

The source has three levels, and each value is worked out at the outermost one that can know it:

    def make():                       # once for each variant and device
        def prepare(q, inputs):       # once for each queue, layouts, sizes, and scalars that
            def launch(q, inputs):    #     grids read; gives None if the guard fails

The parts of the guard that read other scalars are tested at a launch where those have changed.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ...codegen import plan
from ...codegen.plan import Site, Variant
from ...dsl import ir
from ...dsl.ir import walk
from ...dsl.types import I32, I64, Type
from .. import values
from ..core.array import Array
from ..core.faults import FailureTable, caller
from ..core.queue import Queue
from .pysource import Source, indent, tuple_of

if TYPE_CHECKING:
    from ..core.backend import CompilingBackend

MOST_PREPARED = 512
_KEPT_SCRATCH = 1 << 16  # bytes


@dataclass(frozen=True)
class Slot:
    """Python for one argument: a host value of `type`, or with no type an array to point at."""

    text: str
    type: Type | None
    fixed: bool  # the same for every launch of one `prepare`


def _variables(tree: object) -> list[ir.Var]:
    return [name for name in walk.names(tree) if isinstance(name, ir.Var)]


class Writer(Source):
    def __init__(self, site: Site, variant: Variant, table: FailureTable) -> None:
        super().__init__()
        self.site, self.variant, self.table = site, variant, table
        self.inputs = ", ".join([*map(self.name, site.buffers), *map(self.name, site.scalars)])
        self.keyed: list[ir.Var] = []  # the scalars that a prepared launch is fixed to

    def all_of(self, conditions: Sequence[ir.Expr]) -> str:
        return f"({' and '.join(map(self.expr, conditions)) or 'True'})"

    def scratch(self, runner: str) -> list[str]:
        return [
            f"{self.name(b)} = {runner}.temporary({self.bind(b.type.dtype)}, ({self.expr(count)},))"
            for b, count in self.variant.scratch
        ]

    def spilled(self, argument: plan.Spilled) -> str:
        fields = sorted(argument.values, key=lambda field: field[1])
        format = values.layout_format(
            [(values.code(e.type), at) for e, at in fields], argument.size
        )
        return f"{self.packer(format)}{self.exprs(e for e, _ in fields)}"

    def slot(self, argument: plan.Argument) -> Slot:
        match argument:
            case plan.Pointer():
                return Slot(self.name(argument.buffer), None, False)
            case plan.Offset():
                array = self.name(argument.buffer)
                return Slot(f"({array}._address - {array}._block.address)", I64, False)
            case plan.Value():
                fixed = all(
                    name in self.keyed or name in self.site.buffers
                    for name in walk.names(argument.expr)
                )
                return Slot(self.expr(argument.expr), argument.expr.type, fixed)
        assert isinstance(argument, plan.FirstFailure)
        return Slot(str(self.table.first), I32, True)


class _Spill:
    """The device's copy of arguments that are too large to pass, renewed when they change."""

    def __init__(self) -> None:
        self._last: tuple[Queue, bytes, Array] | None = None

    def __call__(self, queue: Queue, data: bytes) -> Array:
        last = self._last
        if last is None or last[0] is not queue or last[1] != data:
            last = self._last = queue, data, queue.constant(np.frombuffer(data, np.uint8))
        return last[2]


class Launcher(Writer):
    """A driver's `emit` adds to `launching`, which runs under the variant's lock."""

    def __init__(
        self, site: Site, variant: Variant, table: FailureTable, sizes: list[ir.Var]
    ) -> None:
        super().__init__(site, variant, table)
        counts = ([e.grid for e in variant.entries], [count for _, count in variant.scratch])
        self.keyed = _variables((sizes, counts))
        self._preparing: list[str] = []
        self.launching: list[str] = []
        self._state: list[str] = []

    def prepared(self, text: str) -> str:
        """A name for the value that `text` has when a launch is prepared."""
        name = self.fresh("c")
        self._preparing.append(f"{name} = {text}")
        return name

    def state(self) -> str:
        """A variable that lasts between launches. It is None at first, and after any error."""
        self._state.append(self.fresh("s"))
        return self._state[-1]

    def _comparable(self, var: ir.Var) -> str:
        """Bytes for a float, because NaN does not equal itself and -0.0 equals 0.0."""
        name = self.name(var)
        return self.packed(var.type, name) if var.type.dtype.kind == "f" else name

    def finish(
        self, backend: CompilingBackend, program: Any, miss: Callable[..., None]
    ) -> Callable[..., Any]:
        """Gives `prepare`. A launch whose deciding scalars have changed calls `miss` instead."""
        variant = self.variant
        before, body, after = [], [], []
        reports = any(plan.Faults() in entry.arguments for entry in variant.entries)
        record = self.fresh()
        keys = list(map(self._comparable, self.keyed))
        give_up = f"return {self.bind(miss)}(q, {self.inputs})"
        if keys:
            changed = " or ".join(f"{key} != {self.prepared(key)}" for key in keys)
            before.append(f"if {changed}: {give_up}")
        live = [test for test in variant.guard if not set(_variables(test)) <= set(self.keyed)]
        settled = [test for test in variant.guard if not any(test is other for other in live)]
        if live:
            watched = tuple_of(self._comparable(v) for v in _variables(live) if v not in self.keyed)
            passed = self.prepared(watched)
            before += [
                f"nonlocal {passed}",
                f"if {passed} != (now := {watched}):",
                f"    if not {self.all_of(live)}: {give_up}",
                f"    {passed} = now",
            ]
        if reports:
            find = self.prepared("q.records.get")
            before.append(f"{record} = {find}({self.bind(caller)}.thread) or q.faults")
        for buffer, count in variant.scratch:
            # Small scratch is kept: the lock and the queue's order give each launch its turn.
            length, dtype = self.prepared(self.expr(count)), buffer.type.dtype
            new = f"q.temporary({self.bind(dtype)}, ({length},))"
            kept = self.prepared(
                f"{new} if {length} <= {_KEPT_SCRATCH // dtype.itemsize} else None"
            )
            before.append(f"{self.name(buffer)} = {new} if {kept} is None else {kept}")
        for entry in variant.entries:
            slots = []
            for argument in entry.arguments:
                if isinstance(argument, plan.Spilled):
                    name = self.fresh()
                    upload = f"{self.bind(_Spill())}(q, {self.spilled(argument)})"
                    varies = walk.names([value for value, _ in argument.values])
                    before.append(f"{name} = {upload if varies else self.prepared(upload)}")
                    slots.append(Slot(name, None, False))
                elif isinstance(argument, plan.Faults):
                    slots.append(Slot(f"{record}.cell", None, False))
                else:
                    slots.append(self.slot(argument))
            grid = self.prepared(self.exprs(entry.grid))
            self.launching = []
            backend.emit(self, program, entry, grid, slots)
            body += [f"if {self.prepared(f'all({grid})')}:", *indent(self.launching)]
        if variant.prints:
            before.append(f"{self.bind(sys)}.stdout.flush()")
            after.append("q.printed = True")
        if reports:
            table = self.bind(self.table)
            after.append("q.reports += 1")
            after.append(f"if {table} not in {record}.suspects: q.watch({record}, {{{table}}})")
        forget = [f"{' = '.join(self._state)} = None"] if self._state else []
        if forget:
            before.insert(0, f"nonlocal {', '.join(self._state)}")
            body = ["try:", *indent(body), "except BaseException:", *indent([*forget, "raise"])]
        launch = [*before, f"with {self.bind(threading.RLock())}:", *indent(body), *after]
        layouts = [f"{self.name(buffer)}._layout" for buffer in self.site.buffers]
        prepare = [
            f"if not {self.all_of(live)}: return None",
            f"key = {tuple_of(['q', *layouts, *keys])}",
            "known = memo.get(key)",
            "if known: return known",
            f"if not {self.all_of(settled)}: return None",
            *self._preparing,
            f"def launch(q, {self.inputs}):",
            *indent(launch),
            f"if len(memo) >= {MOST_PREPARED}: memo.clear()",
            "memo[key] = launch",
            "return launch",
        ]
        make = [
            "memo = {}",
            *forget,
            f"def prepare(q, {self.inputs}):",
            *indent(prepare),
            "return prepare",
        ]
        result: Callable[..., Any] = self.run(["def make():", *indent(make)], "make")()
        return result
