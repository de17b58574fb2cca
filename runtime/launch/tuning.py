"""Choosing between a variant and its alternatives by timing them on real launches.

Every alternative gives the same bits, so any launch may run any of them. A `Tuner` serves one
variant on one device. It sorts launches into size classes, by the bit length of each size, and
holds a `Contest` for each class. For a product that takes 1 ms, with two alternatives:

    launch 1        Runs as usual. If the disk cache has a choice, that runs, and the contest ends.
    launches 2-4    Are timed with events. Under 20 us, the contest would end here.
    up to 250       Are only counted, until they add up to 0.25 s. A thread then compiles the two
                    alternatives, the rivals, while the usual variant goes on running.
    2 rounds of 3   Each variant takes one launch in a round. A rival that is far behind drops out.
    4 more rounds   A rival that wins clearly takes over. The choice goes in the disk cache.

Only launches with exactly the same sizes are compared. Nothing here waits for the device: while
events have not ended, the usual variant runs. Once a contest has ended, the host program calls the
chosen variant's launch directly.
"""

from __future__ import annotations

import contextlib
import os
import random
import threading
import weakref
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ...codegen.choices import Choices
from ...dsl import ir
from ...dsl.errors import DeviceError
from ...dsl.ir import walk
from ...dsl.types import is_integer
from ..core.array import Array
from ..core.backend import Backend
from ..core.locks import Lock
from ..core.memory import Block
from ..core.queue import Args, Command, Queue, Runner, Step
from .launcher import MOST_PREPARED, CacheEntry, CompilingBackend

if TYPE_CHECKING:
    from .variants import Lowered, SiteState

_SAMPLES = 3  # timed launches, which tell how long a launch takes
_SHORTEST = 20e-6  # seconds; events cannot tell quicker launches apart
_WORTH = 0.25  # seconds on the device before rivals are compiled: about what compiling one takes
_POLL = 1e-3  # seconds on the device between two looks at something that is not ready
_EARLY_ROUNDS, _ROUNDS = 2, 6  # the first round only warms up
_FAR_BEHIND = 1.5  # times the usual variant's time, after the early rounds
_CLEAR = 0.95  # the most that a winner may take, as a share of the usual variant's time
_MOST_TRIALS = 300  # then a contest ends with no choice, because its sizes do not repeat

Sizes = tuple[Any, ...]  # the layouts of a launch's arrays, and the scalars that size its work

_compiling = Lock()  # held while a background thread lowers or compiles
_started: weakref.WeakSet[Contest] = weakref.WeakSet()  # those that have had a launch
_order = random.Random(0)


def is_on() -> bool:
    return os.environ.get("GK_TUNE") != "0"


def is_settled() -> bool:
    """Whether every contest has ended. For benchmarks, as `stop` is."""
    return not any(contest.is_open for contest in list(_started))


def stop() -> None:
    """Ends the open contests with no choice, and waits for any compilation that has begun."""
    for contest in list(_started):
        contest.end()
    with _compiling:
        pass


class _Trial(Runner):
    """Runs one launch on a queue, with timed events around each entry point."""

    def __init__(self, queue: Queue) -> None:
        self.backend: Backend = queue.backend
        self.queue = queue
        self.started = False  # the driver has accepted an entry point
        self.seconds = 0.0  # complete once `has_ended` is true
        self._events: list[tuple[Any, Any]] = []

    def submit(self, step: Step, name: str) -> None:
        def run(queue: Queue) -> object:
            event = step(queue)
            self.started = True
            return event

        self._events.append(self.queue.timed(Command(run) if isinstance(step, Command) else run))

    def has_ended(self) -> bool:
        if self._events and self.backend.has_ended(self._events[-1][1]):
            self.seconds = sum(self.backend.seconds(*pair) for pair in self._events)
            self._events = []
        return not self._events


def _share(rival: list[_Trial], usual: list[_Trial]) -> float:
    """The rival's time as a share of the usual variant's, or 1.0 unless it wins clearly."""
    ours, theirs = ([max(t.seconds, 1e-9) for t in ts[1:_ROUNDS]] for ts in (rival, usual))
    shares = sorted(a / b for a, b in zip(ours, theirs, strict=True))
    median = shares[len(shares) // 2]
    # The work may depend on data. Then the quickest launches are the most likely to be alike.
    is_clear = max(median, min(ours) / min(theirs)) <= _CLEAR and shares[-2] < 1
    return median if is_clear else 1.0


class Contest:
    """The choice for one size class. `chosen` is the usual variant until `is_open` is false."""

    def __init__(self, tuner: Tuner, entry: CacheEntry) -> None:
        self._tuner, self._entry, self._usual = tuner, entry, tuner.usual
        self.chosen, self.is_open = tuner.usual, True
        # Each launch takes one from `countdown`, and calls `launch` if that leaves nothing.
        self.countdown = self._launches = 2
        self._samples: list[_Trial] = []
        self._thread: threading.Thread | None = None
        self._rivals: list[Lowered] | None = None  # None until they have been compiled
        self._trials: dict[Sizes, dict[Lowered, list[_Trial]]] = {}
        self._trials_left = _MOST_TRIALS
        self._lock = Lock()

    def end(self) -> None:
        self.is_open, self.countdown, self._trials = False, 0, {}

    # The disk cache holds the winner's share of the usual time, and the `repr` of its choices.

    def recall(self, inputs: Args) -> None:
        """Takes the choice from the disk cache, if it has one."""
        with contextlib.suppress(Exception):  # a miss
            share, _, text = (self._entry.load() or b"").decode().partition(" ")
            choices = {repr(c): c for c in (None, *self._usual.variant.alternatives)}[text]
            winner = self._tuner.rival(choices, inputs) if choices else self._usual
            self._choose(winner, float(share))

    def _decide(self, winner: Lowered, share: float) -> None:
        self._choose(winner, share)
        self._entry.store(f"{share} {winner.choices!r}".encode())

    def _choose(self, winner: Lowered, share: float) -> None:
        note = "no other schedule was clearly faster"
        if winner.choices:
            usual = asdict(Choices.usual(self._tuner.backend.target))
            changes = [f"{k}={v}" for k, v in asdict(winner.choices).items() if v != usual[k]]
            note = f"{', '.join(changes)} took {share:.0%} of the usual schedule's time"
        self.chosen = winner.with_note(f"tuned: {note}")
        self.end()

    def launch(self, queue: Queue, sizes: Sizes, inputs: Args) -> bool:
        """Moves the contest on. Returns whether it has made this launch, as a trial."""
        try:
            with self._lock:
                turn = self._turn(sizes, inputs) if self.is_open else None
        except DeviceError:  # from an event; if the device is broken, the launch will say so
            self.end()
            return False
        if turn is None:
            return False
        (lowered, trials), trial = turn, _Trial(queue)
        try:
            lowered.for_runners(trial, *inputs)(trial, *inputs)
        except Exception:
            self._drop(lowered)
            if trial.started:  # launching again could apply an update twice
                raise
            return False
        trials.append(trial)
        return True

    def _drop(self, lowered: Lowered) -> None:
        with self._lock:
            if lowered is self._usual:
                self.end()
            self._rivals = list(filter(lambda rival: rival is not lowered, self._rivals or ()))
            self._trials = {}

    def _skip(self, launches: float) -> None:
        """Lets about this many launches go by before the next turn."""
        self.countdown = max(int(launches), 1)
        self._launches += self.countdown

    def _turn(self, sizes: Sizes, inputs: Args) -> tuple[Lowered, list[_Trial]] | None:
        """The variant to time now, if any, and the list that its trial belongs in."""
        if len(self._samples) < _SAMPLES:
            self._skip(1)
            return self._usual, self._samples
        if not all(map(_Trial.has_ended, self._samples)):
            self._skip(min(self._launches / 4, 256))
            return None
        each = min(trial.seconds for trial in self._samples)
        if each < _SHORTEST or self._trials_left <= 0:
            self.end()
        elif self._rivals is None:
            lacking = _WORTH - self._launches * each
            if lacking <= 0 and self._thread is None:
                self._start_compiling(inputs)
            self._skip(max(lacking, _POLL) / each)
        elif not self._rivals:
            self._decide(self._usual, 1.0)
        elif turn := self._race(self._rivals, sizes, inputs):
            self._skip(1)
            return turn
        elif self.is_open:
            self._skip(_POLL / each)
        return None

    def _race(
        self, rivals: list[Lowered], sizes: Sizes, inputs: Args
    ) -> tuple[Lowered, list[_Trial]] | None:
        usual = self._usual
        known = self._trials.setdefault(sizes, {lowered: [] for lowered in (usual, *rivals)})
        field = {lowered: trials for lowered, trials in known.items() if lowered.holds(*inputs)}
        if len(field) == 1:
            self._trials_left -= 1
            return None
        rounds = min(map(len, field.values()))
        if rounds >= _ROUNDS or all(len(trials) == _EARLY_ROUNDS for trials in field.values()):
            if not all(trial.has_ended() for trials in field.values() for trial in trials):
                return None
            limit = _FAR_BEHIND * max(trial.seconds for trial in field[usual])
            for rival in [r for r in field if min(t.seconds for t in field[r]) > limit]:
                del field[rival], known[rival]
            if len(field) == 1:
                self._decide(usual, 1.0)
                return None
            if rounds >= _ROUNDS:
                shares = {r: _share(trials, field[usual]) for r, trials in field.items()}
                self._decide(*min(shares.items(), key=lambda item: item[1]))
                return None
        self._trials_left -= 1
        # A fixed order could keep step with a program whose launches are light and heavy in turn.
        return _order.choice([turn for turn in field.items() if len(turn[1]) == rounds])

    def _start_compiling(self, inputs: Args) -> None:
        # Lowering and guards read no elements, so the thread need not keep the memory alive.
        like = tuple(
            Array.over(x.layout, Block(None, x.block.address, 0), x.address, None)
            if type(x) is Array
            else x
            for x in inputs
        )
        # It is no daemon, because a driver may crash if the process exits while it compiles.
        self._thread = threading.Thread(None, self._compile, "gk tuning", (like,), daemon=False)
        try:
            self._thread.start()
        except RuntimeError:  # Python is exiting, or can start no more threads
            self.end()

    def _compile(self, inputs: Args) -> None:
        """Runs in the background. Lowering changes no shared state, so it needs no other lock."""
        rivals = {self._usual.variant.source: self._usual}
        for choices in self._usual.variant.alternatives:
            with _compiling, contextlib.suppress(Exception):  # the rival is dropped
                if not (self.is_open and threading.main_thread().is_alive()):
                    self.end()
                    return
                rival = self._tuner.rival(choices, inputs)
                if rival.variant.source not in rivals:
                    rival.program(self._tuner.backend)
                    rivals[rival.variant.source] = rival
        self._rivals = list(rivals.values())[1:]


class Tuner:
    """The contests of one variant, `usual`, on one device."""

    def __init__(self, state: SiteState, usual: Lowered, backend: CompilingBackend) -> None:
        self._state, self.usual, self.backend = state, usual, backend
        site, variant = state.site, usual.variant
        bounds = [(loop.start, loop.stop, loop.step) for loop in walk.find(site.body, ir.For)]
        counts = [axis.count for nest in walk.find(site.body, ir.Nest) for axis in nest.axes]
        sizing = {*state.sizes, *walk.names((bounds, counts, [e.grid for e in variant.entries]))}
        self._arrays = len(site.buffers)
        # The positions among the inputs of the scalars that decide how much work a launch does.
        self._scalars = [
            k
            for k, var in enumerate(site.scalars, self._arrays)
            if var in sizing and is_integer(var.type)
        ]
        self._by_class: dict[tuple[int, ...], Contest] = {}
        self._by_sizes: dict[Sizes, Contest] = {}
        self._rivals: list[Lowered] = []

    def rival(self, choices: Choices, inputs: Args) -> Lowered:
        """The variant with these choices for these inputs. Size classes share it if they can."""
        for rival in self._rivals:
            if rival.choices == choices and rival.holds(*inputs):
                return rival
        rival = self._state.lower(self.backend.target, inputs, self.usual.earlier, choices)
        self._rivals.append(rival)
        return rival

    def _sizes(self, inputs: Args) -> Sizes:
        return (*[a.layout for a in inputs[: self._arrays]], *[inputs[k] for k in self._scalars])

    def _contest(self, inputs: Args) -> Contest | None:
        """The contest for a launch. It may be None if the usual variant's guard fails."""
        sizes = self._sizes(inputs)
        contest = self._by_sizes.get(sizes)
        if contest is None and self.usual.holds(*inputs):
            lengths = [n for layout in sizes[: self._arrays] for n in layout.shape]
            size_class = tuple(n.bit_length() for n in (*lengths, *sizes[self._arrays :]))
            contest = self._by_class.get(size_class)
            if contest is None:
                variant, backend = self.usual.variant, self.backend
                key = repr((backend.target, self._state.math, variant.alternatives, size_class))
                contest = Contest(self, backend.cache_entry(key, variant.source))
                contest.recall(inputs)
                contest = self._by_class.setdefault(size_class, contest)
            if len(self._by_sizes) >= MOST_PREPARED:
                self._by_sizes.clear()
            self._by_sizes[sizes] = contest
        return contest

    def best(self, inputs: Args, *, compiled: bool) -> Lowered:
        """The choice so far, for inputs that pass the usual variant's guard."""
        contest = self._contest(inputs)
        if contest is None or not contest.chosen.holds(*inputs):
            return self.usual
        return self._compiled(contest) if compiled else contest.chosen

    def _compiled(self, contest: Contest) -> Lowered:
        """The contest's choice. A choice from the disk cache is dropped if it does not compile."""
        if contest.chosen.choices:
            try:
                contest.chosen.program(self.backend)
            except Exception:
                contest.chosen = self.usual
        return contest.chosen

    def prepare(self, queue: Queue, *inputs: Any) -> Callable[..., None] | None:
        """Takes the place of the usual variant's `prepare`."""
        contest, backend = self._contest(inputs), self.backend
        if contest is None:
            return None
        is_open = contest.is_open  # read first, because another thread may end the contest
        prepare = self._compiled(contest).for_queues(backend)
        launch: Callable[..., None] | None = prepare(queue, *inputs)
        if launch is None and self.usual.holds(*inputs):
            launch = self.usual.for_queues(backend)(queue, *inputs)
        if launch is None or not is_open:
            return launch
        _started.add(contest)

        def counted(queue: Queue, *inputs: Any) -> None:
            contest.countdown -= 1
            if contest.countdown > 0:
                launch(queue, *inputs)
            elif not (
                contest.is_open and self.usual.holds(*inputs) and self._contest(inputs) is contest
            ):
                self._state.launch(queue, *inputs)  # prepares afresh
            elif not contest.launch(queue, self._sizes(inputs), inputs):
                launch(queue, *inputs)

        return counted


if hasattr(os, "register_at_fork"):
    # A child would inherit the locks of a compiler that was stopped half way. It cannot use a
    # driver, so it never compiles.
    os.register_at_fork(
        before=_compiling.acquire,
        after_in_parent=_compiling.abandon,
        after_in_child=_compiling.abandon,
    )
