"""The most iterations of a loop. Devices count them in 64 bits, with room to round up."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..span import Span

MOST_ITERATIONS = 2**62


def require_countable(counts: Sequence[int], span: Span | None) -> None:
    """As in NumPy, an axis of length 0 does not excuse the others."""
    if math.prod(count or 1 for count in counts) > MOST_ITERATIONS:
        where, size = f"{span}: " if span else "", " x ".join(map(str, counts))
        raise ValueError(f"{where}{size} iterations are past the limit of 2**62 for one loop")
