"""What the passes that lower one site share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ...dsl import ir
from ...dsl.ir import build, walk
from ...dsl.ir.poly import Poly
from ...dsl.types import I32, I64, Scalar, Type, is_integer
from .. import low
from ..choices import Choices
from ..low import Builtin, Memory
from ..plan import Site
from ..target import Target
from .facts import Facts


@dataclass(frozen=True)
class Stage:
    """An entry point before it is printed. `threads` and `grid` are as in `plan.Entry`.

    `suffix` ends its name, and tells it from the site's other stages.
    """

    suffix: str
    body: ir.Block
    threads: int
    grid: tuple[ir.Expr, ...]
    resident: int = 1  # the compiler should leave registers for this many groups at a time


@dataclass(frozen=True)
class Slotted:
    """Scratch with a slot of `size` elements for each thread of a launch, or for each group."""

    memory: Memory
    size: ir.Expr
    per_thread: bool


@dataclass
class Context:
    """The state of one site's lowering. Passes add to the fields from `known` on as they go."""

    site: Site
    target: Target
    choices: Choices
    facts: Facts
    small: bool = True  # every count and span is below the target's index limit
    tuned: bool = True  # there is enough work to be worth more variants
    # The integer lets whose values are polynomials. `learn` adds to them.
    known: dict[ir.Var, Poly] = field(default_factory=dict)
    mutable: set[ir.Var] = field(default_factory=set)
    scratch: list[tuple[Memory, ir.Expr]] = field(default_factory=list)
    slotted: list[Slotted] = field(default_factory=list)
    shared_bytes: int = 0
    extra_bytes: int = 0  # how much of the target's `extra_shared` is in use
    notes: list[str] = field(default_factory=list)
    # Arrays whose loads the C compiler must not move past a barrier, as it may if they are
    # `restrict`.
    fenced: set[Memory] = field(default_factory=set)
    # A schedule's arrays in shared memory, where a barrier stands between each write and any read.
    staged: set[Memory] = field(default_factory=set)
    # The arrays of which every iteration reads the same elements, such as a filter. Wide loads gain
    # little there, so a general variant does not ask how they are aligned.
    common: set[ir.Buffer] = field(default_factory=set)
    alternatives: list[Choices] = field(default_factory=list)

    @property
    def narrow(self) -> bool:
        """Whether to use 32-bit indices. On a CPU they turn vector loads into gathers."""
        return self.small and self.target.schedule == "gpu"

    @property
    def shared_left(self) -> int:
        return self.target.shared_limit - self.shared_bytes

    @property
    def busy_groups(self) -> int:
        """Enough groups to keep the device busy, if each of them loops over the work."""
        return self.choices.groups_per_unit * self.target.units

    def offer(self, **changes: Any) -> None:
        """Says that these other choices might be faster here, which only a trial can tell."""
        other = replace(self.choices, **changes)
        if self.tuned and other != self.choices and other not in self.alternatives:
            self.alternatives.append(other)

    def scaled(self, size: int) -> int:
        """A size below which some tuning does not pay, for a target that tunes sooner or later."""
        return size * self.target.tuned_from // Target.tuned_from

    def group_size(self, wanted: int) -> int:
        """The largest power of two, up to `wanted`, that the device allows as a group's size."""
        return 1 << max(1, min(wanted, self.target.group_limit)).bit_length() - 1

    def learn(self, tree: object) -> None:
        """Records the integer lets that are polynomials in variables that never change."""
        self.mutable.update(stmt.var for stmt in walk.find(tree, ir.Assign))
        for let in walk.find(tree, ir.Let):
            if is_integer(let.var.type):
                poly = self.poly(let.value)
                if all(self._is_plain(atom) for atom in poly.atoms):
                    self.known[let.var] = poly
                else:
                    self.known.pop(let.var, None)

    def _is_plain(self, atom: ir.Expr) -> bool:
        return isinstance(atom, Builtin) or (isinstance(atom, ir.Var) and atom not in self.mutable)

    def poly(self, expr: ir.Expr) -> Poly:
        """An index as a polynomial, in which each let that has been learnt is expanded."""
        return Poly.of(expr, self.known, wrapping=False)

    def let(self, name: str, value: ir.Expr, into: list[ir.Stmt]) -> ir.Expr:
        """Names a value: as an argument if the host knows it, else by a `Let` added to `into`."""
        if self.facts.is_host(value):
            return self.facts.param(name, value)
        if isinstance(value, ir.Var | Builtin):
            return value
        into.append(ir.Let(var := ir.Var(value.type, name), value))
        self.learn(into[-1])
        return var

    def index_type(self, axes: Sequence[ir.Axis]) -> Scalar:
        """A type that holds the number of iterations, with room to step past it."""
        if not self.narrow or any(axis.var.type is not I32 for axis in axes):
            return I64
        total = self.total(axes, I64)
        fits = len(axes) <= 1 or self.facts.at_most(total, self.target.index_limit - 1)
        return I32 if fits else I64

    def total(self, axes: Sequence[ir.Axis], type: Type | None = None) -> ir.Expr:
        """The number of iterations that the axes have together."""
        type = type or self.index_type(axes)
        return low.mul(low.to(1, type), *(low.to(axis.count, type) for axis in axes))

    def new_scratch(self, name: str, type: Type, length: ir.Expr) -> Memory:
        memory = low.scratch(name, type)
        self.scratch.append((memory, length))
        return memory

    def shared(self, name: str, type: Type, length: int) -> tuple[Memory, ir.Stmt]:
        """A new array in shared memory and its declaration. It counts towards the group's limit."""
        self.shared_bytes += type.dtype.itemsize * length
        return low.array(name, type, length, "shared")

    def most_groups(self, threads: int, wanted: int | None = None) -> ir.Expr:
        """The most groups to launch, given the grid's limit and the scratch that each needs."""
        most = min(self.target.grid_limit[0], wanted or 2**31)
        if not self.slotted:
            return build.index(most)
        # For each size of slot, the bytes that a group needs for each element. Many arrays have the
        # same size, so adding them up here keeps the host's expression short.
        weights: Counter[ir.Expr] = Counter()
        for s in self.slotted:
            weights[s.size] += s.memory.type.dtype.itemsize * (threads if s.per_thread else 1)
        each = [low.mul(low.to(size, I64), weight) for size, weight in weights.items()]
        small = self.target.schedule == "gpu" and threads < self.choices.threads
        busy = self.busy_groups * (self.choices.threads // threads if small else 1)
        room = build.index(self.choices.scratch_bytes)
        afford = low.div(room, build.op("max", low.add(*each), 1))
        return build.op("max", build.op("min", afford, min(most, busy)), 1)

    def each_group(
        self,
        groups: ir.Expr,
        threads: int,
        work: Callable[[ir.Expr], Sequence[ir.Stmt]],
        *,
        most: int | None = None,
        between: ir.Block = (),
    ) -> tuple[ir.Block, ir.Expr]:
        """Code that runs `work(k)` for each `k` below `groups`, and the number of groups to launch.

        Usually group `k` runs `work(k)`. But fewer groups are launched if `most`, the device or the
        scratch sets a limit, or if only the device knows `groups`. Each group then loops over
        several values of `k`, and runs `between` after each.
        """
        first = low.to(low.GROUP, groups.type)
        limit = self.most_groups(threads, most)
        group = ir.Var(groups.type, "group")
        if not self.facts.is_host(groups):
            launched = self.most_groups(threads, min(most or 2**31, self.busy_groups))
        elif most is None and not self.slotted and self.facts.ask(low.compare("le", groups, limit)):
            return (ir.Let(group, first), *work(group)), low.to(groups, I64)
        else:
            launched = low.compare("min", low.to(groups, I64), limit)
        lets: list[ir.Stmt] = []
        count = self.let("groups", groups, lets)
        each = low.loop(group, first, count, (*work(group), *between), step=Builtin(I32, "groups"))
        return (*lets, *each), launched
