"""A progress bar for long work."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(total: int, step: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with each amount done. A terminal shows a bar after a second.

    Work that fits in one `step` gets no bar.
    """
    if total <= step or sys.stderr is None or not sys.stderr.isatty():
        yield lambda done: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=unit, unit_scale=True, delay=1, leave=False) as bar:
        yield bar.update
