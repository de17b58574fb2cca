"""Facts about a body that are needed before the line that reveals them.

Each new fact raises `Hints.version`, which makes `Context.until_stable` run the body again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Literal

from ..types import Type

Flag = Literal[
    "several",  # a variable is assigned more than once, so it has one promoted type
    "mutable",  # a variable is assigned in a loop or an `if`, so it cannot be a chain of `Let`s
    "settled",  # nothing more will decide a variable's type, so it takes its default
    "in_memory",  # a parallel loop changes a fixed array other than by a reduction
    "stored",  # that change is a store or an atomic, so sums into the array are scatters too
    "collides",  # iterations of a loop may update one element of an array that is in memory
    "mixed",  # such a loop also uses the array in another way, so it is not a reduction
    "read_only",  # an array name is at times bound to an array that cannot be written
    "shared",  # an array name is at times bound to an array that other iterations can see
    "narrow",  # in mixed precision, an array name swaps with one that is stored as f32
    "tangled",  # two rebound array names of a body may share memory
    "group",  # a parallel loop holds parallel loops
    "early",  # a body returns from under control flow
]


class Hint:
    """What is known of one variable, loop or body. A flag, once set, is never cleared."""

    def __init__(self, owner: Hints) -> None:
        self.owner = owner
        self.flags: set[Flag] = set()
        self.declared: Type | None = None
        self.typed: Type | None = None  # the promoted element type of the typed values assigned
        self.literal: type | None = None  # the widest kind of the literals assigned
        self.counts = False  # it starts from an integer literal
        # It starts from a literal or is given an integer, so if it is a float, it is untyped.
        self.untyped = False
        self.shape: tuple[int, ...] = ()
        self.pending = False  # a later assignment may still decide its type

    def __contains__(self, flag: Flag) -> bool:
        return flag in self.flags

    def mark(self, *flags: Flag) -> None:
        if not self.flags.issuperset(flags):
            self.flags.update(flags)
            self.owner.version += 1


class Hints:
    """The hints of one body for one set of argument types."""

    def __init__(self) -> None:
        self.table: dict[Hashable, Hint] = defaultdict(lambda: Hint(self))
        self.version = 0

    def __getitem__(self, key: Hashable) -> Hint:
        return self.table[key]

    def settle(self) -> None:
        """After a pass that taught nothing: variables that still lack a type get their default."""
        for hint in self.table.values():
            if hint.pending:
                hint.mark("settled")
