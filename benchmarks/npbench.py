"""NPBench's NumPy programs under gk, beside the same text under CuPy.

    python npbench.py CHECKOUT [PROGRAM]... [--preset S] [--only check|time|warm] [--jobs N]

CHECKOUT is a clone of github.com/spcl/npbench. Each program runs as it is written there, except
that `import numpy as np` becomes `from gk import np`, or `import cupy as np`. Its array arguments
start on the device. The check compares its results, and every array argument afterwards, with
NumPy's, by the tolerances that NPBench gives. A time includes the wait for the device.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import runpy
import statistics
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gk
import numpy as np
from timing import cells, heading, verdict

NUMPY_IMPORT = "import numpy as np"
MEAN_TARGET, TARGET = 0.9, 2.0


@dataclass(frozen=True)
class Library:
    """What the programs import as `np`, and how arrays get to its device and back."""

    import_line: str
    upload: Callable[[Any], Any]
    download: Callable[[Any], Any]
    finish: Callable[[list[Any]], object]


def finish_in_gk(values: list[Any]) -> None:
    gk.eval(*(value for value in values if isinstance(value, gk.Array)))
    gk.device().synchronize()


NUMPY = Library(NUMPY_IMPORT, np.copy, np.asarray, lambda values: None)
GK = Library("from gk import np", lambda x: gk.asarray(x, copy=True), np.asarray, finish_in_gk)


def cupy_library() -> Library | None:
    if importlib.util.find_spec("cupy") is None:
        return None
    import cupy

    wait = cupy.cuda.runtime.deviceSynchronize
    return Library("import cupy as np", cupy.array, cupy.asnumpy, lambda values: wait())


class Program:
    """One of NPBench's programs, with its inputs at one preset."""

    def __init__(self, checkout: Path, name: str, preset: str) -> None:
        described = checkout / "bench_info" / f"{name}.json"
        self.info = info = json.loads(described.read_text(encoding="utf-8"))["benchmark"]
        folder = checkout / "npbench" / "benchmarks" / info["relative_path"]
        self.path = folder / f"{info['module_name']}_numpy.py"
        self.inputs = dict(info["parameters"][preset])
        if init := info.get("init"):
            make = runpy.run_path(str(folder / f"{info['module_name']}.py"))[init["func_name"]]
            made = make(*(self.inputs[key] for key in init["input_args"]))
            keys = init["output_args"]
            self.inputs.update(zip(keys, made if len(keys) > 1 else [made], strict=True))

    def function(self, library: Library) -> Callable[..., Any]:
        text = self.path.read_text(encoding="utf-8").replace(NUMPY_IMPORT, library.import_line)
        names: dict[str, Any] = {}
        exec(compile(text, self.path, "exec"), names)
        return names[self.info["func_name"]]

    def run(self, library: Library) -> tuple[float, list[Any]]:
        """The seconds that one run takes; and its results, followed by its array arguments."""
        function = self.function(library)
        arrays = {key: library.upload(self.inputs[key]) for key in self.info["array_args"]}
        arguments = [arrays.get(key, self.inputs[key]) for key in self.info["input_args"]]
        library.finish(arguments)
        start = time.perf_counter()
        result = function(*arguments)
        results = [] if result is None else list(result) if isinstance(result, tuple) else [result]
        results += arrays.values()
        library.finish(results)
        return time.perf_counter() - start, results

    def check(self) -> None:
        wanted, got = self.run(NUMPY)[1], self.run(GK)[1]
        rtol, atol = self.info.get("rtol", 1e-5), self.info.get("atol", 1e-8)
        for k, (want, mine) in enumerate(zip(wanted, got, strict=True)):
            want, mine = np.asarray(want), GK.download(mine)
            if want.shape != mine.shape:
                raise ValueError(f"result {k} has shape {mine.shape}, and NumPy's {want.shape}")
            if not np.allclose(want, mine, rtol=rtol, atol=atol, equal_nan=True):
                error = np.linalg.norm(want - mine) / np.linalg.norm(want)
                if not error < self.info.get("norm_error", 1e-5):
                    raise ValueError(f"result {k} differs from NumPy's by {error:.2g} of its norm")

    def warm_up(self, library: Library) -> None:
        """The first run learns where gk cuts a long loop, so the second may compile too."""
        for _ in range(2 if library is GK else 1):
            self.run(library)

    def milliseconds(self, library: Library, seconds: float) -> float:
        """The median of the runs after warming up: as many as start within `seconds`, up to 15."""
        self.warm_up(library)
        end = time.perf_counter() + seconds
        times = [self.run(library)[0]]
        while time.perf_counter() < end and len(times) < 15:
            times.append(self.run(library)[0])
        return statistics.median(times) * 1e3


def failure(error: Exception, options: argparse.Namespace) -> str:
    if options.traceback:
        traceback.print_exception(error)
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"


def warm(names: list[str], options: argparse.Namespace) -> bool:
    """Runs each program under gk and under CuPy, so that both have their kernels on disk."""
    libraries = [library for library in (GK, cupy_library()) if library]
    for name in names:
        program = Program(options.checkout, name, options.preset)
        for library in libraries:
            try:
                program.warm_up(library)
            except Exception as error:
                cells(name, library.import_line, failure(error, options))
    return True


def check(names: list[str], options: argparse.Namespace) -> bool:
    agreed = 0
    for name in names:
        try:
            Program(options.checkout, name, options.preset).check()
        except Exception as error:
            cells(name, failure(error, options))
        else:
            cells(name, "agrees")
            agreed += 1
    print(f"\n{agreed} of {len(names)} agree with NumPy at preset {options.preset}\n")
    return agreed == len(names)


def measure(names: list[str], options: argparse.Namespace) -> bool:
    cupy = cupy_library()
    peer, peer_name = (cupy, "CuPy") if cupy else (NUMPY, "NumPy")
    print(f"{gk.device().name}; preset {options.preset}; milliseconds\n")
    heading("Program", peer_name, "gk", f"gk / {peer_name}")
    ratios = []
    for name in names:
        program = Program(options.checkout, name, options.preset)
        times, texts = [], []
        for library in (peer, GK):
            try:
                times.append(program.milliseconds(library, options.seconds))
                texts.append(f"{times[-1]:,.2f}")
            except Exception as error:
                texts.append(failure(error, options))
        if len(times) == 2:
            ratios.append(times[1] / times[0])
        cells(name, *texts, verdict(ratios[-1], TARGET) if len(times) == 2 else "")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"\nGeometric mean of {len(ratios)}: {verdict(mean, MEAN_TARGET)}")
    return True


STAGES = {"warm": warm, "check": check, "time": measure}


def in_processes(stage: str, names: list[str], options: argparse.Namespace) -> bool:
    """Runs a stage in several processes, each of which takes every nth program."""
    flags = ["--preset", options.preset, "--only", stage, *["--traceback"] * options.traceback]
    command = [sys.executable, __file__, str(options.checkout)]
    shares = [names[k :: options.jobs] for k in range(min(options.jobs, len(names)))]
    children = [subprocess.Popen([*command, *share, *flags]) for share in shares]
    statuses = [child.wait() for child in children]
    return not any(statuses)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("programs", nargs="*", help="names in bench_info/; by default, all")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PROGRAM")
    parser.add_argument("--preset", default="S", choices=["S", "M", "L", "paper"])
    parser.add_argument("--only", choices=STAGES, help="by default, check and then time")
    parser.add_argument("--jobs", type=int, default=1, help="processes that check or warm")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to repeat a timing")
    parser.add_argument("--traceback", action="store_true", help="show where a program failed")
    options = parser.parse_intermixed_args()
    known = sorted(path.stem for path in (options.checkout / "bench_info").glob("*.json"))
    if not known:
        parser.error(f"{options.checkout} is no checkout of NPBench: it has no bench_info/*.json")
    if unknown := [name for name in options.programs + options.skip if name not in known]:
        parser.error(f"NPBench has no program {unknown[0]}; it has {', '.join(known)}")
    names = [name for name in options.programs or known if name not in options.skip]
    passed = True
    for stage in [options.only] if options.only else ["check", "time"]:
        if options.jobs > 1 and stage != "time":
            passed &= in_processes(stage, names, options)
        else:
            passed &= STAGES[stage](names, options)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
