"""The limits on an array's axes and on a loop's iterations.

Devices count iterations in 64 bits, and need room to round up.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..span import Span

MOST_AXES = 16
MOST_ITERATIONS = 2**62


def require_countable(counts: Sequence[int], span: Span | None) -> None:
    """Raises a ValueError past the limit. As in NumPy, it does so even if one count is 0."""
    if math.prod(count or 1 for count in counts) > MOST_ITERATIONS:
        where, size = f"{span}: " if span else "", " x ".join(map(str, counts))
        raise ValueError(f"{where}{size} iterations are past the limit of 2**62 for one loop")
