"""Timing, and the table of ratios."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

Work = Callable[[], object]


@dataclass(frozen=True)
class Timed:
    """Something to time, and how to wait for its device."""

    work: Work
    wait: Work = lambda: None


def medians(*contenders: Timed, calls: int = 40, rounds: int = 7, rest: float = 0) -> list[float]:
    """Microseconds per call. The contenders take turns, so that all meet the same conditions.

    `rest` is the seconds to wait before each turn, for another's spinning threads to go to sleep.
    """
    samples: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds + 1):
        for contender, taken in zip(contenders, samples, strict=True):
            work = contender.work
            time.sleep(rest)
            start = time.perf_counter()
            for _ in range(calls):
                work()
            contender.wait()
            taken.append((time.perf_counter() - start) / calls * 1e6)
    return [statistics.median(taken[1:]) for taken in samples]


def cells(*values: object) -> None:
    """Prints a row of a Markdown table."""
    text = (f"{v:,.1f}" if isinstance(v, float) else str(v) for v in values)
    print(f"| {' | '.join(text)} |", flush=True)


def heading(*names: str) -> None:
    cells(*names)
    cells(*["---"] * len(names))


def verdict(ratio: float, target: float) -> str:
    return f"{ratio:.2f} ({'≤' if ratio <= target else 'misses'} {target:.2f})"
