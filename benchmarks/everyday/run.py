"""Everyday kernels beside their peers: `python run.py [NAME or SET]... [--device D]...`.

On a GPU the sets are everyday, batch1, batch2 and batch3, and the peers are plain CUDA or the usual
library. On a CPU, twelve everyday kernels run beside Numba. Each result is checked on its first
call. The exit status is 1 if a job raises or is wrong; a missed target does not change it.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gk
import numpy as np
from cases import Array, Bench, Case, Job, Suite, in_turn
from gk.runtime.launch import tuning

sys.path.append(str(Path(__file__).resolve().parent.parent))
from timing import Timed, cells, heading, medians, verdict

GPU_SETS = ("everyday", "batch1", "batch2", "batch3")
PEER = "peer"
# Shorter jobs show the cost of a launch, and are not held to `Job.portable`.
PORTABLE_FROM_US = 200


class WrongResult(Exception):
    pass


@dataclass
class Outcome:
    """What a job came to, for the peer and for each device by its spec."""

    job: Job
    times: dict[str, float] = field(default_factory=dict)
    first_calls: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    settled: bool = True

    @contextmanager
    def guard(self, *who: str) -> Iterator[None]:
        """Reports a failure, and lets the run go on."""
        try:
            yield
        except Exception as error:
            wrong = isinstance(error, WrongResult)
            self.failures |= dict.fromkeys(who, "WRONG" if wrong else type(error).__name__)
            details = error if wrong else traceback.format_exc(limit=-4)
            print(f"{self.job.name}, {', '.join(who)}: {details}", file=sys.stderr, flush=True)

    def ratio(self, over: str, under: str) -> float | None:
        known = over in self.times and under in self.times
        return self.times[over] / self.times[under] if known else None


def results(returned: Any, args: Any, out: tuple[int, ...]) -> tuple[Any, ...]:
    if returned is None:
        return tuple(args[position] for position in out)
    return returned if isinstance(returned, tuple) else (returned,)


def compare(got: Array, expected: Array, case: Case, xp: Any) -> None:
    if got.shape != expected.shape:
        raise WrongResult(f"the shape is {got.shape}, not {expected.shape}")
    got, expected = got.ravel(), expected.ravel()
    if expected.dtype.kind in "fc":
        size = abs(expected)
        allowed = case.tolerance * (size + float(size.sum()) / size.size)
        if not np.isfinite(float(allowed[0])):
            raise WrongResult("the expected result is not finite")
        right = abs(got - expected) <= allowed
    else:
        right = got == expected
    wrong = right.size - int(xp.count_nonzero(right))
    if wrong > case.outliers * right.size:
        at = int(right.argmin())
        raise WrongResult(
            f"{wrong} of {right.size} elements differ; {at} is {got[at]}, not {expected[at]}"
        )


def copied(case: Case, bench: Bench, device: gk.Device) -> list[Any]:
    return [
        bench.to_gk(a, device, case.structs.get(i)) if isinstance(a, bench.xp.ndarray) else a
        for i, a in enumerate(case.args)
    ]


def checked(
    outcome: Outcome, bench: Bench, devices: list[gk.Device], peers: bool
) -> dict[str, Timed]:
    """Makes each contender's first call, and gives those that are right."""
    case = outcome.job.make(bench)
    copies = [copied(case, bench, device) for device in devices]
    expected = results((case.reference or case.peer)(), case.args, case.out)
    bench.wait()
    contenders = {}
    for device, args in zip(devices, copies, strict=True):
        with outcome.guard(str(device)):
            start = time.perf_counter()
            returned = case.kernel(*args)
            device.synchronize()
            outcome.first_calls[str(device)] = time.perf_counter() - start
            mine = results(None if case.out else returned, args, case.out)
            for got, right in zip(mine, expected, strict=True):
                compare(bench.from_gk(got), right, case, bench.xp)
            contenders[str(device)] = Timed(lambda a=args: case.kernel(*a), device.synchronize)
    if peers or not outcome.job.slow_to_build:
        with outcome.guard(PEER):
            if case.reference:
                case.peer()
                bench.wait()
            contenders[PEER] = Timed(case.peer, bench.wait)
    return contenders


def settle(outcome: Outcome, contenders: dict[str, Timed], seconds: float) -> None:
    """Runs gk's contenders until tuning has made its choices, or for `seconds` at most."""
    ours = {who: contender for who, contender in contenders.items() if who != PEER}
    deadline = time.perf_counter() + seconds
    while not (tuning.is_settled() or outcome.failures) and time.perf_counter() < deadline:
        for who, contender in ours.items():
            with outcome.guard(who):
                contender.work()
                contender.wait()
    outcome.settled = tuning.is_settled()
    tuning.stop()


def timed(outcome: Outcome, contenders: dict[str, Timed], budget_us: float, rest: float) -> None:
    """Gives each contender about `budget_us`, but no fewer than three turns after a warm-up."""
    once = {}
    for who, contender in contenders.items():
        with outcome.guard(who):
            start = time.perf_counter()
            contender.work()
            contender.wait()
            once[who] = (time.perf_counter() - start) * 1e6
    if not once:
        return
    rounds = min(max(int(budget_us / max(once.values())) - 1, 3), 7)
    calls = {who: max(round(budget_us / (rounds + 1) / us), 1) for who, us in once.items()}
    turns = [
        Timed(in_turn(*[contenders[w].work] * n), contenders[w].wait) for w, n in calls.items()
    ]
    taken = medians(*turns, calls=1, rounds=rounds, rest=rest)
    outcome.times = {who: us / n for (who, n), us in zip(calls.items(), taken, strict=True)}


def measure(job: Job, xp: Any, devices: list[gk.Device], options: argparse.Namespace) -> Outcome:
    outcome, bench = Outcome(job), Bench(xp, devices[0], options.scale)
    with outcome.guard(*map(str, devices)):
        contenders = checked(outcome, bench, devices, options.peers)
        if not options.warm:
            settle(outcome, contenders, options.settle)
            timed(outcome, contenders, options.ms * 1e3, rest=0 if devices[0].is_gpu else 0.03)
    contenders = {}
    gc.collect()
    with outcome.guard(PEER):
        bench.release(devices)
    return outcome


def judged(ratio: float | None, target: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.2f}" if target is None else verdict(ratio, target)


def print_row(outcome: Outcome, specs: list[str]) -> None:
    job, first = outcome.job, specs[0]

    def taken(who: str) -> object:
        return outcome.failures.get(who) or outcome.times.get(who, "")

    row = [taken(PEER), taken(first), judged(outcome.ratio(first, PEER), job.target)]
    held = outcome.times.get(first, 0) >= PORTABLE_FROM_US
    for spec in specs[1:]:
        row += [taken(spec), judged(outcome.ratio(spec, first), job.portable if held else None)]
    seconds = (f"{outcome.first_calls[s]:.2f}" if s in outcome.first_calls else "-" for s in specs)
    cells(job.name, job.peer, *row, ", ".join(seconds))


def print_summary(suite: Suite, outcomes: list[Outcome], specs: list[str]) -> None:
    print()
    for over, under in [(specs[0], PEER), *((spec, specs[0]) for spec in specs[1:])]:
        ratios = {o.job.name: r for o in outcomes if (r := o.ratio(over, under)) is not None}
        if ratios:
            targets = (suite.mean, suite.worst) if under == PEER else (None, None)
            mean = judged(statistics.geometric_mean(ratios.values()), targets[0])
            worst = max(ratios, key=ratios.__getitem__)
            print(
                f"- {over} / {under}, {len(ratios)} of {len(suite.jobs)} jobs: geometric mean "
                f"{mean}; worst {judged(ratios[worst], targets[1])}, {worst}"
            )
    if unsettled := [outcome.job.name for outcome in outcomes if not outcome.settled]:
        print(f"- Timed before tuning had settled (see --settle): {', '.join(unsettled)}")
    if failed := [outcome.job.name for outcome in outcomes if outcome.failures]:
        print(f"- Failed: {', '.join(failed)}")


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a job or a set; by default, all")
    add("--device", action="append", help="further ones are compared with the first")
    add("--no-peers", dest="peers", action="store_false", help="skip peers that are slow to build")
    add("--warm", action="store_true", help="only make and check first calls, to fill the caches")
    add("--part", default="1/1", metavar="I/N", help="every Nth job, starting from the Ith")
    add("--ms", type=float, default=60, help="the time for each contender (default: 60)")
    add("--settle", type=float, default=2, help="a job's most seconds for tuning (default: 2)")
    add("--scale", type=float, default=1, help="the share of each job's full work (default: 1)")
    return parser


def main() -> int:
    parser = command_line()
    options = parser.parse_intermixed_args()
    devices = [gk.device(spec) for spec in options.device] if options.device else [gk.device()]
    specs, on_gpu = [str(device) for device in devices], devices[0].is_gpu
    suites = [importlib.import_module(name).SUITE for name in (GPU_SETS if on_gpu else ["on_cpu"])]
    jobs = [(suite.name, job.name) for suite in suites for job in suite.jobs]
    if unknown := set(options.names).difference(*jobs):
        parser.error(f"{specs[0]} has no job or set named {', '.join(sorted(unknown))}")
    part, parts = map(int, options.part.split("/"))
    wanted = [names for names in jobs if not options.names or set(names) & set(options.names)]
    wanted = wanted[part - 1 :: parts]
    xp = importlib.import_module("cupy") if on_gpu else np

    print(f"{devices[0].name}; microseconds per call")
    further = [title for spec in specs[1:] for title in (f"gk, {spec}", f"{spec} / {specs[0]}")]
    titles = ["Job", "Peer", "Peer's time", f"gk, {specs[0]}", "gk / peer", *further]
    failed = False
    for suite in suites:
        if chosen := [job for job in suite.jobs if (suite.name, job.name) in wanted]:
            print(f"\n## {suite.name}\n")
            heading(*titles, "First call, s")
            outcomes = []
            for job in chosen:
                outcomes.append(measure(job, xp, devices, options))
                print_row(outcomes[-1], specs)
            print_summary(suite, outcomes, specs)
            failed |= any(outcome.failures for outcome in outcomes)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
