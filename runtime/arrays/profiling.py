"""Device time per kernel."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any, Self

from ..core import hooks, scope
from ..core.backend import Backend


@dataclass(frozen=True)
class Timing:
    launches: int
    seconds: float


class Profile:
    """What `gk.profile` measured. `print` shows a table."""

    def __init__(self) -> None:
        self._pending: deque[tuple[str, Backend, Any, Any]] = deque()
        self._totals: dict[str, Timing] = {}

    def __enter__(self) -> Self:
        hooks.lazy.start()
        active = scope.current.get()
        scope.enter(profiles=(*(active.profiles if active else ()), self._add))
        return self

    def __exit__(self, *error: object) -> None:
        try:
            hooks.lazy.start()
        finally:
            scope.leave()

    def _add(self, name: str, backend: Backend, start: Any, end: Any) -> None:
        self._pending.append((name, backend, start, end))
        if len(self._pending) % 64 == 0:  # so that the events of a long run do not pile up
            self._gather(wait=False)

    def _gather(self, wait: bool) -> None:
        while self._pending:
            name, backend, start, end = self._pending[0]
            if not (wait or backend.has_ended(end)):
                return
            backend.await_event(end)
            old = self._totals.get(name, Timing(0, 0.0))
            self._totals[name] = Timing(old.launches + 1, old.seconds + backend.seconds(start, end))
            self._pending.popleft()

    @property
    def kernels(self) -> dict[str, Timing]:
        """Each kernel's `.launches` and `.seconds`, the slowest first. It waits for the work."""
        self._gather(wait=True)
        return dict(sorted(self._totals.items(), key=lambda row: -row[1].seconds))

    def __str__(self) -> str:
        kernels = self.kernels
        total = sum(timing.seconds for timing in kernels.values()) or 1.0
        width = max(map(len, ["kernel", *kernels]))
        lines = [f"{'kernel':{width}}  launches    total ms     each us   share"]
        for name, t in kernels.items():
            times = f"{t.seconds * 1e3:10.3f}  {t.seconds * 1e6 / t.launches:10.1f}"
            lines.append(f"{name:{width}}  {t.launches:8}  {times}  {t.seconds / total:6.1%}")
        return "\n".join(lines)


def profile() -> Profile:
    """Inside `with gk.profile() as p`, this thread's launches are timed on their devices."""
    return Profile()
