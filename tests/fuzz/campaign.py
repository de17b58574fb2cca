"""Runs many generated programs, and logs each one's outcome on each driver.

    campaign.py run LOG --seeds 0:20000 --drivers intel,pocl/4 --seconds 600 --jobs 2 --optimise
    campaign.py counts LOG...
    campaign.py shrink SEED DRIVER [--optimise]

`run` skips what LOG already holds. A worker process that crashes or hangs is replaced.
"""

import argparse
import collections
import gc
import json
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from dataclasses import replace
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "support"))

OUTCOMES = ("agreed", "refused", "cut off", "crashed", "failed", "not run")
_WRONG = ("refused", "crashed", "failed")
_FRESH_EVERY = 400  # programs, since drivers leak and caches grow
_STALLED = 900  # seconds, for a hang that uses no processor


def _serve(pipe, folder, cpu_seconds, optimise):
    """A worker's loop. It gets a seed, a driver and perhaps a shrunk source, and sends a record."""
    os.environ.update(GK_CACHE_DIR=f"{folder}/gk", POCL_CACHE_DIR=f"{folder}/pocl")
    os.environ.update(POCL_WORK_GROUP_SPECIALIZATION="0", OPENBLAS_NUM_THREADS="1")
    os.environ["GK_CACHE_IR"] = "0"  # the comparison patches the compiler, which must then run
    os.environ["GK_TUNE"] = "0"  # the seed, and not timing, picks among a variant's alternatives
    import gk
    from compare import Case, driver
    from generator import Seeded

    def find(name):
        found = [gk.device(name)] if name in ("cuda", "reference") else gk.devices()
        return next((device for device in found if driver(device) == name), None)

    devices, case, latest = {}, None, None
    gc.set_threshold(50_000)
    for seed, name, source in iter(pipe.recv, None):
        if name not in devices:
            devices[name] = find(name)
            gc.freeze()
        if devices[name] is None:
            pipe.send({"outcome": "no driver"})
            continue
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # its signal ends the process
        start = time.process_time()
        try:
            if latest != (seed, source):
                case, latest = Case(Seeded(seed)), (seed, source)
                case.program = replace(case.program, source=source or case.program.source)
            calls = case.check(devices[name], optimise)
            record = {"outcome": "agreed" if calls else "not run", **calls}
            record["optimised"] = optimise or case.settings.driver_optimises
            record["variants"] = case.variants
            record["reached"] = sorted(case.reached)
        except gk.CompileError as error:
            record = {"outcome": "refused", "detail": str(error)}
        except Exception as error:
            detail = "".join(traceback.format_exception(error, limit=-4))
            record = {"outcome": "failed", "kind": type(error).__name__, "detail": detail[-3000:]}
        signal.setitimer(signal.ITIMER_PROF, 0)
        pipe.send(record | {"seconds": round(time.process_time() - start, 3)})


class Worker:
    def __init__(self, cpu_seconds, optimise):
        self._options, self._process = (cpu_seconds, optimise), None

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._folder, self._served = tempfile.mkdtemp(prefix="gk-fuzz-"), 0
        args = (theirs, self._folder, *self._options)
        self._process = context.Process(target=_serve, args=args, daemon=True)
        self._process.start()
        theirs.close()

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.join()
            shutil.rmtree(self._folder, ignore_errors=True)
            self._process = None

    def check(self, seed, driver, source=None, deadline=float("inf")):
        """Gives a record, or None if the deadline comes first."""
        if not self._process:
            self._start()
        self._pipe.send((seed, driver, source))
        self._served += 1
        try:
            if self._pipe.poll(max(0, min(_STALLED, deadline - time.monotonic()))):
                record = self._pipe.recv()
                # A failure may leave the driver in any state.
                if self._served >= _FRESH_EVERY or record.get("kind") == "DeviceError":
                    self.stop()
                return record
            record = {"outcome": "cut off"} if time.monotonic() < deadline else None
        except (EOFError, ConnectionError):
            self._process.join()
            status = self._process.exitcode
            outcome = "cut off" if status == -signal.SIGPROF else "crashed"
            record = {"outcome": outcome, "detail": f"exit status {status}"}
        self.stop()
        return record


def read(*logs):
    """The last record for each seed and driver. A line that a crash cut short is passed over."""
    lines = (line for log in logs if log.exists() for line in log.read_text().splitlines())
    records = (json.loads(line) for line in lines if line.endswith("}"))
    return {(record["seed"], record["driver"]): record for record in records}


def run(log, seeds, drivers, seconds, jobs, cpu_seconds, optimise, first_failure):
    done, deadline, lock = read(log), time.monotonic() + seconds, threading.Lock()
    every = {name: int(n or 1) for name, _, n in (d.partition("/") for d in drivers.split(","))}
    waiting, ended = iter(range(*map(int, seeds.split(":")))), threading.Event()
    missing = set()

    def work(file):
        worker = Worker(cpu_seconds, optimise)
        for seed in waiting:
            for name in every:
                if seed % every[name] or (seed, name) in done or name in missing:
                    continue
                record = None if ended.is_set() else worker.check(seed, name, deadline=deadline)
                if record is None:
                    return worker.stop()
                if record["outcome"] == "no driver":
                    missing.add(name)
                    continue
                with lock:
                    print(json.dumps({"seed": seed, "driver": name, **record}), file=file)
                if first_failure and record["outcome"] in _WRONG:
                    ended.set()
        return worker.stop()

    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a", buffering=1) as file:
        print(file=file)
        threads = [threading.Thread(target=work, args=(file,), daemon=True) for _ in range(jobs)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    if missing:
        print(f"not found: {', '.join(sorted(missing))}")
    return counts([log]) or int(missing == set(every))


def counts(logs):
    """Prints how many programs had each outcome. Returns the exit status: 1 if any went wrong."""
    records = read(*logs).values()
    for name in sorted({record["driver"] for record in records}):
        own = [record for record in records if record["driver"] == name]
        tally = collections.Counter(record["outcome"] for record in own)
        seconds = sum(record.get("seconds", 0) for record in own)
        print(f"{name}: {len(own)} programs in {seconds:.0f} s of processor time: ", end="")
        print(", ".join(f"{tally[outcome]} {outcome}" for outcome in OUTCOMES))
        agreed = [record for record in own if record["outcome"] == "agreed"]
        judged = [record for record in agreed if record.get("oracle")]
        interpreted = sum("interpreter" in r and "oracle" not in r for r in agreed)
        print(f"  {len(judged)} had values compared with the oracle,", end=" ")
        print(f"in {sum(record['oracle'] for record in judged)} calls")
        print(f"    {sum(r['optimised'] for r in judged)} with the driver's optimiser on")
        print(f"    {sum(r['variants'] == 0 for r in judged)} needed no device code")
        print(f"  {interpreted} had values compared with the interpreter alone")
        print(
            f"  {len(agreed) - len(judged) - interpreted} only failed their checks, on both sides"
        )
        print(f"  {tally['cut off'] + tally['not run']} were skipped: cut off, or not run")
        reached = collections.Counter(name for r in agreed for name in r.get("reached", ()))
        if reached:
            listed = (f"{name} {count}" for name, count in sorted(reached.items()))
            print(f"  programs that agreed, by the passes that they reached: {', '.join(listed)}")
        for outcome in OUTCOMES[1:-1]:
            if seeds := [str(record["seed"]) for record in own if record["outcome"] == outcome]:
                print(f"  {outcome}: {' '.join(seeds[:40])}{' ...' * (len(seeds) > 40)}")
    return int(any(record["outcome"] in _WRONG for record in records))


def shrink(seed, driver, cpu_seconds, optimise):
    """Shrinks a failing program's text in a worker, since a driver's crash would end Hypothesis."""
    from compare import Case
    from generator import Seeded
    from reduce import reduce

    worker, case = Worker(cpu_seconds, optimise), Case(Seeded(seed))
    last = first = worker.check(seed, driver)

    def fails(source):
        nonlocal last
        record = worker.check(seed, driver, source)
        same = all(record.get(key) == first.get(key) for key in ("outcome", "kind"))
        last = record if same else last
        return same

    if first["outcome"] != "agreed":
        case.program = replace(case.program, source=reduce(case.program.source, fails))
    worker.stop()
    print(case, last["outcome"], last.get("detail", ""), sep="\n")
    return 0


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    commands = parser.add_subparsers(required=True)
    running, counting, shrinking = (commands.add_parser(n) for n in ("run", "counts", "shrink"))
    for command, function in ((running, run), (counting, counts), (shrinking, shrink)):
        command.set_defaults(function=function)
    running.add_argument("log", type=Path)
    running.add_argument("--seeds", default="0:20000", help="START:STOP")
    running.add_argument(
        "--drivers",
        default="intel,pocl,cuda,opencl-gpu",
        help="with commas between; NAME/4 takes every fourth seed",
    )
    running.add_argument("--seconds", type=float, default=float("inf"), help="the time limit")
    running.add_argument("--jobs", type=int, default=1, help="worker processes")
    running.add_argument("--first-failure", action="store_true", help="stop there")
    counting.add_argument("logs", type=Path, nargs="+")
    shrinking.add_argument("seed", type=int)
    shrinking.add_argument("driver")
    for command in (running, shrinking):
        command.add_argument("--cpu-seconds", type=float, default=30, help="for one program")
        command.add_argument(
            "--optimise", action="store_true", help="keep the driver's optimiser on"
        )
    options = vars(parser.parse_args())
    return options.pop("function")(**options)


if __name__ == "__main__":
    sys.exit(main())
