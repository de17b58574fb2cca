"""The plan of a kernel and the variants of its sites, from the disk cache if they are there."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping

from ...codegen.plan import Plan, Site, Variant
from ...dsl import ir
from .keys import Key

_SLOTS = 16


def plan(kernel: ir.Kernel, key: Key, on_device: frozenset[int] = frozenset()) -> tuple[Plan, Key]:
    """The plan of the kernel that `key` stands for, and the key that stands for the plan."""

    def make() -> Plan:
        from ...codegen.planning.planner import plan

        return plan(kernel, on_device)

    return key.then("plan", sorted(on_device)).recall(make)


class StoredVariants:
    """The variants that any process has made of one site. `key` covers the target and the choices.

    They are not filed by the launch that they were made for, since each serves all launches that
    pass its guard. They fill numbered slots, which the caller tries in turn. `pinned` has the small
    sizes that each earlier variant of the site was made for, which steer how general a new one is.
    """

    def __init__(self, site: Site, key: Key, pinned: list[Mapping[ir.Expr, int]]) -> None:
        self._key, self._pinned = key.then(len(pinned)), pinned
        self._shared = (*site.buffers, *site.scalars)  # a guard must speak of these very objects
        self._free: int | None = None

    def like(self, scalars: Mapping[ir.Var, int], small: int) -> Iterator[Variant]:
        """Those that were made for the same sizes as in `scalars`, where those are `small`.

        Another would be right if its guard held, but might be more general, and so slower, than
        the one that lowering would make. Sizes above `small` count as one, as in `Facts.meet`.
        """
        for slot in range(_SLOTS):
            found = self._key.then(slot).load(self._shared)
            if found is None:
                self._free = slot
                return
            pinned, variant = found[0]
            pairs = ((then, scalars.get(size, then)) for size, then in variant.pinned.items())
            if pinned == self._pinned and all(a == b or min(a, b) > small for a, b in pairs):
                yield variant

    def add(self, variant: Variant) -> None:
        """Stores a variant in the first empty slot that was met, or else in place of another."""
        slot = zlib.crc32(variant.source.encode()) % _SLOTS if self._free is None else self._free
        self._key.then(slot).store((self._pinned, variant), self._shared)
