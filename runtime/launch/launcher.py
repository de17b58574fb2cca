"""Writes the Python that launches one variant.

The source has three levels, and each value is worked out at the outermost one that can know it:

    def make():                       # once for each variant and device
        def prepare(q, inputs):       # once for each queue, set of layouts and "keyed" scalars
            def launch(q, inputs):    # at every launch

The keyed scalars are arrays' sizes and whatever a grid or a scratch size depends on. For
`y += a * x`, `prepare` tests the guard, works out the grid and packs the length. That leaves
`launch` to pass two pointers and `a`. A test of the guard that reads an unkeyed scalar is repeated
in `launch`, but only when that scalar has changed. So is one that reads an array's offset.

Every runner's launches are written here, and only their ending differs. For a queue, the driver's
`emit` writes the call of the driver in place. For any other runner, `launch` hands the grids and
the arguments to a function, which records, times or counts them.
"""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ...codegen import plan
from ...codegen.plan import Entry, Site, Variant
from ...dsl import ir
from ...dsl.ir import walk
from ...dsl.signature import Math
from ...dsl.types import I32, I64, Type
from .. import values
from ..core.array import Array
from ..core.backend import Backend, Grid
from ..core.faults import FailureTable, caller
from ..core.locks import Lock
from ..core.queue import Runner, Step
from .pysource import Source, indent, tuple_of

MOST_PREPARED = 512
_MOST_REFUSED = 16 * MOST_PREPARED
_KEPT_SCRATCH = 1 << 16  # bytes

# Takes a runner and a site's inputs, and gives a `launch`. It gives None if the guard fails.
Prepare = Callable[..., Any]
Launches = Sequence[tuple[Entry, Grid, Sequence[Array | bytes]]]  # an array stands for its pointer
Uploader = Callable[[], Callable[[Runner, bytes], Array]]  # makes one spilled argument's `_upload`


@dataclass(frozen=True)
class ArgumentText:
    """Python source for one argument: a host value of `type`, or with no type an array."""

    text: str
    type: Type | None = None
    fixed: bool = False  # the same for every launch of one `prepare`


class CacheEntry(Protocol):
    """A place in the disk cache. `load` gives None if it is empty or damaged."""

    def load(self) -> bytes | None: ...

    def store(self, data: bytes) -> None: ...


class CompilingBackend(Backend):
    """A device that runs generated source."""

    @abstractmethod
    def build(self, source: str, math: Math) -> Any:
        """Compiles the source, or loads the binary from the disk cache if it is there."""

    @abstractmethod
    def cache_entry(self, *key: str) -> CacheEntry:
        """The place for something that is true of this device and driver alone."""

    @abstractmethod
    def freeze(
        self, program: Any, entry: Entry, grid: Grid, arguments: Sequence[Array | bytes]
    ) -> Step:
        """A launch with these arguments. An array stands for its pointer, and is not kept alive."""

    @abstractmethod
    def emit(
        self, out: Launcher, program: Any, entry: Entry, grid: str, arguments: list[ArgumentText]
    ) -> list[str]:
        """Lines of Python that launch an entry point on the queue `q`, as quickly as can be.

        `grid` names the prepared grid. The lines run under the variant's lock.
        """


class Memo(dict[tuple[Any, ...], Callable[..., None]]):
    """Prepared launches, of which it keeps a bounded number.

    A loop over slices of changing length prepares a launch at every turn, and keeping each for a
    while would cost more than preparing it. So a full memo turns many away before it starts afresh.
    """

    __slots__ = ("_refused",)

    def __init__(self) -> None:
        self._refused = 0

    def offer(self, key: tuple[Any, ...], launch: Callable[..., None]) -> None:
        if len(self) < MOST_PREPARED or key in self:
            self[key] = launch
        elif self._refused < _MOST_REFUSED:
            self._refused += 1
        else:
            self.clear()
            self._refused = 0


def _variables(tree: object) -> list[ir.Var]:
    return [name for name in walk.names(tree) if isinstance(name, ir.Var)]


def _upload(runner: Runner, data: bytes) -> Array:
    return runner.constant(np.frombuffer(data, np.uint8))


class _LastUpload:
    """Like `_upload`, but it uploads again only when the queue or the bytes have changed."""

    def __init__(self) -> None:
        self._last: tuple[Runner, bytes, Array] | None = None

    def __call__(self, queue: Runner, data: bytes) -> Array:
        last = self._last
        if last is None or last[0] is not queue or last[1] != data:
            last = self._last = queue, data, _upload(queue, data)
        return last[2]


class Launcher(Source):
    """Writes one variant's `prepare`. `sizes` are the scalars that follow from arrays' shapes."""

    def __init__(
        self, site: Site, variant: Variant, table: FailureTable, sizes: list[ir.Var]
    ) -> None:
        super().__init__()
        self._site, self._variant, self._table = site, variant, table
        self._inputs = self.inputs_of(site)
        counts = ([e.grid for e in variant.entries], [count for _, count in variant.scratch])
        self._keyed = _variables((sizes, counts))  # a prepared launch is for one value of each
        self._reports = any(plan.Faults() in entry.arguments for entry in variant.entries)
        self._preparing: list[str] = []
        self._launching: list[str] = []  # what comes before the launch itself
        self._state: list[str] = []

    # For a driver's `emit`

    def prepared(self, text: str) -> str:
        """A name for the value that `text` has when a launch is prepared."""
        name = self.fresh("c")
        self._preparing.append(f"{name} = {text}")
        return name

    def state(self) -> str:
        """A variable that lasts between launches. It is None at first, and after any error."""
        self._state.append(self.fresh("s"))
        return self._state[-1]

    def locked(self, lock: str, lines: list[str], on_error: Sequence[str] = ()) -> list[str]:
        """`with lock:` around `lines`, written out to save the call of `Lock.__enter__`."""
        acquire, release = self.prepared(f"{lock}.acquire"), self.prepared(f"{lock}.release")
        return [
            "try:",
            *indent([f"{acquire}()", *lines]),
            "except BaseException:",
            *indent([*on_error, f"{lock}.abandon()", "raise"]),
            f"{release}()",
        ]

    # The two endings of a launch

    def for_queues(
        self,
        backend: CompilingBackend,
        program: Any,
        holds: Callable[..., bool],
        miss: Callable[..., None],
    ) -> Prepare:
        """Launches call the driver and are reused. One that no longer fits calls `miss`.

        `holds` tests the whole guard. Writing that out again would slow every first call.
        """
        self._recheck(f"return {self.bind(miss)}(q, {self._inputs})")
        lines, after = [], []
        if self._reports:
            # `Queue.fault_cell` and `Queue.expect`, written out to save their calls.
            table = self.bind(self._table)
            self._launching += [
                f"try: record = q.records[{self.bind(caller)}.thread]",
                "except (KeyError, AttributeError): record = q.faults",
            ]
            after.append("q.reports += 1")
            after.append(f"if {table} not in record.suspects: q.watch(record, {{{table}}})")
        if self._variant.prints:
            after.append("q.printed = True")
        for entry, grid, arguments in self._entries(_LastUpload, "record.cell"):
            launch = backend.emit(self, program, entry, grid, arguments)
            lines += [f"if {self.prepared(f'all({grid})')}:", *indent(launch)]
        forget = []
        if self._state:
            forget = [f"{' = '.join(self._state)} = None"]
            self._launching.insert(0, f"nonlocal {', '.join(self._state)}")
        layouts = [f"{self.name(buffer)}.layout" for buffer in self._site.buffers]
        return self._define(
            once=[f"memo = {self.bind(Memo)}()", *forget],
            first=[
                f"if not {self.all_of(self._live)}: return None",
                f"key = {tuple_of(['q', *layouts, *map(self._comparable, self._keyed)])}",
                "if known := memo.get(key): return known",
                f"if not {self.bind(holds)}({self._inputs}): return None",
            ],
            launch=[*self.locked(self.bind(Lock()), lines, forget), *after],
            last=["memo.offer(key, launch)"],
        )

    def for_runners(self, submit: Callable[[Runner, Launches], None]) -> Prepare:
        """Launches call `submit`. Each is used once, by a caller that has tested the guard."""
        launches = []
        for entry, grid, arguments in self._entries(lambda: _upload, "q.fault_cell()"):
            data = (a.text if a.type is None else self.packed(a.type, a.text) for a in arguments)
            launches.append(tuple_of([self.bind(entry), grid, tuple_of(data)]))
        expect = f"q.expect({self.bind(self._table)}, {self._variant.prints})"
        return self._define(launch=[f"{self.bind(submit)}(q, {tuple_of(launches)})", expect])

    def _define(
        self,
        launch: list[str],
        once: Sequence[str] = (),
        first: Sequence[str] = (),
        last: Sequence[str] = (),
    ) -> Prepare:
        """Runs the source. `first` and `last` open and close `prepare`, and `once` precedes it."""
        if self._variant.prints:
            self._launching.append(f"{self.bind(sys)}.stdout.flush()")
        launch = [f"def launch(q, {self._inputs}):", *indent([*self._launching, *launch])]
        prepare = [*first, *self._preparing, *launch, *last, "return launch"]
        make = [*once, f"def prepare(q, {self._inputs}):", *indent(prepare), "return prepare"]
        result: Prepare = self.run(["def make():", *indent(make)], "make")()
        return result

    @cached_property
    def _live(self) -> list[ir.Expr]:
        """The guard's tests that can change between launches of one `prepare`."""
        return [test for test in self._variant.guard if self._unkeyed(test)]

    def _unkeyed(self, tests: object) -> list[str]:
        """Python for each value that `tests` read, and that a prepared launch does not fix."""
        scalars = [self._comparable(var) for var in _variables(tests) if var not in self._keyed]
        return [*scalars, *map(self.expr, walk.find(tests, plan.Offset))]

    def _comparable(self, var: ir.Var) -> str:
        """Bytes for a float, because NaN does not equal itself and -0.0 equals 0.0."""
        name = self.name(var)
        return self.packed(var.type, name) if var.type.dtype.kind == "f" else name

    def _recheck(self, give_up: str) -> None:
        """Makes a launch run `give_up` if its scalars do not suit what was prepared."""
        if keys := list(map(self._comparable, self._keyed)):
            changed = " or ".join(f"{key} != {self.prepared(key)}" for key in keys)
            self._launching.append(f"if {changed}: {give_up}")
        if live := self._live:
            watched = tuple_of(self._unkeyed(live))
            passed = self.prepared(watched)
            self._launching += [
                f"nonlocal {passed}",
                f"if {passed} != (now := {watched}):",
                f"    if not {self.all_of(live)}: {give_up}",
                f"    {passed} = now",
            ]

    def _entries(
        self, uploader: Uploader, cell: str
    ) -> Iterator[tuple[Entry, str, list[ArgumentText]]]:
        """Allocates the scratch, and gives each entry point with its grid and its arguments.

        `cell` is Python for the array in which the kernels report failures.
        """
        for buffer, count in self._variant.scratch:
            # Small scratch is allocated once and shared by the launches. They cannot use it at the
            # same time, because the lock and the queue put them in order.
            length, dtype = self.prepared(self.expr(count)), buffer.type.dtype
            new = f"q.temporary({self.bind(dtype)}, ({length},))"
            kept = self.prepared(
                f"{new} if {length} <= {_KEPT_SCRATCH // dtype.itemsize} else None"
            )
            self._launching.append(f"{self.name(buffer)} = {new} if {kept} is None else {kept}")
        for entry in self._variant.entries:
            arguments = [self._argument(argument, uploader, cell) for argument in entry.arguments]
            yield entry, self.prepared(self.exprs(entry.grid)), arguments

    def _argument(self, argument: plan.Argument, uploader: Uploader, cell: str) -> ArgumentText:
        match argument:
            case plan.Pointer():
                return ArgumentText(self.name(argument.buffer))
            case plan.Faults():
                return ArgumentText(cell)
            case plan.FirstFailure():
                return ArgumentText(str(self._table.first), I32, fixed=True)
            case plan.Offset():
                return ArgumentText(self.expr(argument), I64)
            case plan.Value():
                names = walk.names(argument.expr)
                fixed = all(name in self._keyed or name in self._site.buffers for name in names)
                return ArgumentText(self.expr(argument.expr), argument.expr.type, fixed)
            case plan.Spilled():
                fields = sorted(argument.values, key=lambda field: field[1])
                codes = [(values.code(value.type), offset) for value, offset in fields]
                pack = self.packer(values.layout_format(codes, argument.size))
                exprs, name = [value for value, _ in fields], self.fresh()
                upload = f"{self.bind(uploader())}(q, {pack}{self.exprs(exprs)})"
                varies = walk.names(exprs)
                self._launching.append(f"{name} = {upload if varies else self.prepared(upload)}")
                return ArgumentText(name)
