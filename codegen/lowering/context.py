"""What the passes that lower one site share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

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
    """An entry point before printing. `grid` is in host expressions."""

    suffix: str
    body: ir.Block
    threads: int
    grid: tuple[ir.Expr, ...]


@dataclass(frozen=True)
class Slotted:
    """Global scratch with `size` elements for each thread, or each group, of a launch."""

    memory: Memory
    size: ir.Expr
    per_thread: bool


@dataclass
class Context:
    site: Site
    target: Target
    choices: Choices
    facts: Facts
    small: bool = True  # every count and span is below the target's index limit
    tuned: bool = True  # there is enough work to be worth more variants
    known: dict[ir.Var, Poly] = field(default_factory=dict)
    mutable: set[ir.Var] = field(default_factory=set)
    scratch: list[tuple[Memory, ir.Expr]] = field(default_factory=list)
    slotted: list[Slotted] = field(default_factory=list)
    shared_bytes: int = 0
    extra_bytes: int = 0  # of the target's `extra_shared`
    notes: list[str] = field(default_factory=list)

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

    def group_size(self, wanted: int) -> int:
        """The largest power of two, up to `wanted`, that the device allows as a group's size."""
        return 1 << max(1, min(wanted, self.target.group_limit)).bit_length() - 1

    def learn(self, tree: object) -> None:
        """Notes the lets that are polynomials in variables that do not change."""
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
        return Poly.of(expr, self.known, wrapping=False)

    def let(self, name: str, value: ir.Expr, into: list[ir.Stmt]) -> ir.Expr:
        """Names a value: as an argument if the host knows it, else by a statement."""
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
        type = type or self.index_type(axes)
        return low.mul(low.to(1, type), *(low.to(axis.count, type) for axis in axes))

    def new_scratch(self, name: str, type: Type, length: ir.Expr) -> Memory:
        memory = low.scratch(name, type)
        self.scratch.append((memory, length))
        return memory

    def shared(self, name: str, type: Type, length: int) -> tuple[Memory, ir.Stmt]:
        self.shared_bytes += type.dtype.itemsize * length
        return low.array(name, type, length, "shared")

    def most_groups(self, threads: int, wanted: int | None = None) -> ir.Expr:
        """The most groups that a launch may have."""
        most = min(self.target.grid_limit[0], wanted or 2**31)
        if not self.slotted:
            return build.index(most)
        # The bytes that a group needs for each element of each size. Many arrays share a size.
        weights: Counter[ir.Expr] = Counter()
        for s in self.slotted:
            weights[s.size] += s.memory.type.dtype.itemsize * (threads if s.per_thread else 1)
        each = [low.mul(low.to(size, I64), weight) for size, weight in weights.items()]
        room = build.index(self.choices.scratch_bytes)
        afford = low.div(room, build.op("max", low.add(*each), 1))
        return build.op("max", build.op("min", afford, min(most, self.busy_groups)), 1)

    def each_group(
        self,
        groups: ir.Expr,
        threads: int,
        work: Callable[[ir.Expr], Sequence[ir.Stmt]],
        *,
        most: int | None = None,
        between: ir.Block = (),
    ) -> tuple[ir.Block, ir.Expr]:
        """Runs `work` for each of `groups` numbers, and says how many groups to launch.

        A group takes several numbers in turn if there are more than `most`, than the device
        allows, or than the host can tell. It then runs `between` after each.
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
