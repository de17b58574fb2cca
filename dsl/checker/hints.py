"""Facts about a body that are needed before the line that reveals them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Literal

from ..types import Type

Flag = Literal[
    "several",  # a variable is assigned more than once, so it has one promoted type
    "mutable",  # ... and under control flow, so it cannot be a chain of `Let`s
    "settled",  # nothing more will decide a variable's type, so it takes its default
    "in_memory",  # a parallel loop changes a fixed array in a way that a variable cannot take
    "stored",  # ... by plain stores or atomics, so that its sums are scatters, as any array's are
    "collides",  # iterations of a loop may update one element of such an array
    "mixed",  # ... but the loop is no reduction, as it uses the array in another way too
    "read_only",  # an array name is at times bound to an array that cannot be written
    "shared",  # ... or to one that other iterations can see
    "narrow",  # in mixed precision, an array name trades with one that holds f32
    "tangled",  # two such names of a body may hold the same storage
    "group",  # a parallel loop holds parallel loops
    "early",  # a body returns from under control flow
]


class Hint:
    """What is known of one variable, loop or body. It only ever grows."""

    def __init__(self, owner: Hints) -> None:
        self.owner = owner
        self.flags: set[Flag] = set()
        self.declared: Type | None = None
        self.typed: Type | None = None  # the promoted element type of the typed values assigned
        self.literal: type | None = None  # the widest kind of the literals assigned
        self.counts = False  # it starts from an integer literal
        # It starts from a literal or is given an integer, so a float's width is not its own.
        self.untyped = False
        self.shape: tuple[int, ...] = ()
        self.pending = False

    def __contains__(self, flag: Flag) -> bool:
        return flag in self.flags

    def mark(self, *flags: Flag) -> None:
        if not self.flags.issuperset(flags):
            self.flags.update(flags)
            self.owner.version += 1


class Hints:
    """The hints of one body for one set of argument types."""

    def __init__(self) -> None:
        self.table: dict[Hashable, Hint] = {}
        self.version = 0

    def __getitem__(self, key: Hashable) -> Hint:
        if key not in self.table:
            self.table[key] = Hint(self)
        return self.table[key]

    def settle(self) -> None:
        for hint in self.table.values():
            if hint.pending:
                hint.mark("settled")
