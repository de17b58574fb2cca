"""Programs that are extreme in one way, each as a function of its size.

`python extremes.py NAME=SIZE...` loads, dumps and launches each, under a cap on memory and
processor time, and prints its outcome and the time of each step.
"""

import argparse
import json
import re
import resource
import signal
import time
from pathlib import Path

import gk
import numpy as np

HEAD = "kernel run(x: mut f32[n], a: int):\n"
LOOP = HEAD + "    for i in parallel(n):\n"


def _each(template, count, start=0):
    return "".join(template.format(k=k, j=k - 1) for k in range(start, count + start))


def _doubling(parameter, body, first, call):
    """A chain of helpers, each of which calls the one before it twice."""

    def make(size):
        chain = _each(f"def h{{k}}({parameter}):\n    {body}\n", size, 1)
        return f"def h0({parameter}):\n    {first}\n{chain}{call.format(k=size)}\n"

    return make


_TWICE = "return h{j}(v) * h{j}(v + 1)"
_PLUS = "return v + 1"
# These would be 2^size times as long if written out.
DOUBLING = {
    "scalars": _doubling("v: f32", _TWICE, _PLUS, LOOP + "        if x[i] < 0: x[i] = h{k}(x[i])"),
    "integers": _doubling("v: int", _TWICE, _PLUS, LOOP + "        if x[i] < 0: x[h{k}(i)] += 1"),
    "host": _doubling("v: int", _TWICE, _PLUS, HEAD + "    if a < 0: x[:] = h{k}(a)"),
    "broadcast": _doubling("v: f32", _TWICE, _PLUS, HEAD + "    if x[0] < 0: x[:] = h{k}(x)"),
    "asserts": _doubling(
        "v: f32", _TWICE, "assert v > 0; return v", LOOP + "        if x[i] < 0: x[i] = h{k}(x[i])"
    ),
    "arrays": _doubling("v: f32[n]", _TWICE, _PLUS, HEAD + "    x[:] = h{k}(x)"),
    "mut": _doubling("v: mut f32[n]", "h{j}(v); h{j}(v)", "v += 1", HEAD + "    h{k}(x)"),
    "tuples": _doubling(
        "v: f32", "return h{j}(v)[0], h{j}(v)[1]", "return v, v", HEAD + "    x[0] = h{k}(1.0)[0]"
    ),
    "literal": _doubling("v: f32", _TWICE, _PLUS, HEAD + "    if a < 0: x[:] = h{k}(1.0)"),
    "constant": _doubling("v: int", _TWICE, _PLUS, "const C = h{k}(1)\n" + HEAD + "    x[0] = C"),
    "const parameter": _doubling(
        "v: const", "return h{j}(2 * v) + h{j}(2 * v + 1)", _PLUS, HEAD + "    x[0] = h{k}(1)"
    ),
    "lets": lambda size: (
        LOOP
        + "        t0 = i\n"
        + _each("        t{k} = t{j} * t{j} + t{j}\n", size, 1)
        + f"        x[t{size} % n] += 1\n"
    ),
    "array lets": lambda size: (
        HEAD
        + "    t0 = x\n"
        + _each("    t{k} = t{j} * t{j} + t{j}[::-1]\n", size, 1)
        + f"    x[:] = t{size}\n"
    ),
    "structs": lambda size: (
        "struct S0:\n    a: u8\n"
        + _each("struct S{k}:\n    a: S{j}\n    b: S{j}\n", size, 1)
        + f"{HEAD}    s = zeros(1, S{size})\n    x[0] = s[0]{'.a' * (size + 1)}\n"
    ),
    "constants": lambda size: (
        "const C0 = (1,)\n"
        + _each("const C{k} = (C{j}, C{j})\n", size, 1)
        + f"{HEAD}    x[0] = C{size} == C{size}\n"
    ),
    "tables": lambda size: (
        "const C0 = [1]\n"
        + _each("const C{k} = [C{j}, C{j}]\n", size, 1)
        + f"{HEAD}    x[0] = sum(C{size})\n"
    ),
    "joined": lambda size: (
        "const C0 = (1,)\n"
        + _each("const C{k} = C{j} + C{j}\n", size, 1)
        + f"{HEAD}    x[0] = len(C{size})\n"
    ),
    "powers": lambda size: (
        "const C0 = 3\n"
        + _each("const C{k} = C{j} * C{j}\n", size, 1)
        + f"{HEAD}    x[0] = C{size} % 7\n"
    ),
    "unrolled": lambda size: (
        LOOP
        + "".join(f"{' ' * (8 + k)}for j{k} in range(2 if a < 0 else 0):\n" for k in range(size))
        + f"{' ' * (8 + size)}x[i] += 1\n"
    ),
    "retyped": lambda size: (
        HEAD
        + "".join(
            f"{' ' * (4 + k)}t{k} = 0\n{' ' * (4 + k)}while t{k} < -a:\n" for k in range(size)
        )
        + "".join(f"{' ' * (4 + k)}t{k - 1} += x[0]\n" for k in range(size, 0, -1))
    ),
    "choices": lambda size: LOOP + f"        x[i] = {'(i if ' * size}i{' < a else 2)' * size}\n",
    "flags": lambda size: (
        LOOP
        + "        t0 = i < a\n"
        + _each("        t{k} = t{j} & t{j}\n", size, 1)
        + f"        if t{size}: x[i] = 0\n"
    ),
    "endless": lambda size: (
        "def h(v: int):\n    while v > 0:\n        v = v % 7 + 1\n    return v\n"
        + f"const C = h({size})\n{HEAD}    x[0] = C\n"
    ),
    "huge": lambda size: f"const C = sum(arange(2 ** {size + 6}))\n{HEAD}    x[0] = C\n",
    "sizes": lambda size: (
        HEAD
        + "    t0 = n + a\n"
        + _each("    t{k} = t{j} * (t{j} + n)\n", size, 1)
        + f"    for i in parallel(min(t{size}, n)): x[i] = 0\n"
    ),
    "clips": lambda size: HEAD + f"    x[:] = {'clip(' * size}x{', 0, a)' * size}\n",
    "indices": lambda size: LOOP + f"        x[i] = {'x[int(' * size}0{') * 0 + i]' * size}\n",
}

# These grow in step with their size, and so should the time they take.
LONG = {
    "sum": lambda size: LOOP + f"        x[i] = {' + '.join(['x[i]'] * size)}\n",
    "array sum": lambda size: HEAD + f"    x[:] = {' + '.join(['x'] * size)}\n",
    "and": lambda size: LOOP + f"        if i > 0{_each(' and i != {k}', size)}: x[i] = 0\n",
    "statements": lambda size: (
        LOOP
        + "        t0 = x[i]\n"
        + _each("        t{k} = t{j} * 0.5 + {k}\n", size, 1)
        + f"        x[i] = t{size}\n"
    ),
    "updates": lambda size: (
        LOOP
        + "        t = x[i]\n"
        + _each("        if t > {k}: t -= 1\n", size)
        + "        x[i] = t\n"
    ),
    "stores": lambda size: HEAD + _each("    x[(a + {k}) % n] = {k}\n", size),
    "scatters": lambda size: LOOP + _each("        x[(i + {k}) % n] += 1\n", size),
    "elifs": lambda size: (
        LOOP + "        if i == -1: x[i] = 0\n" + _each("        elif i == {k}: x[i] = {k}\n", size)
    ),
    "loops": lambda size: HEAD + _each("    for i in parallel(n): x[i] += {k}\n", size),
    "array statements": lambda size: (
        HEAD
        + "    t0 = x\n"
        + _each("    t{k} = t{j} * 0.5 + {k}\n", size, 1)
        + f"    x[:] = t{size}\n"
    ),
    "helpers": lambda size: (
        _each("def h{k}(v: f32):\n    return v * {k}\n", size)
        + LOOP
        + _each("        x[i] = h{k}(x[i])\n", size)
    ),
    "kernels": lambda size: (
        _each("kernel k{k}(x: mut f32[n]):\n    x += {k}\n", size) + HEAD + "    k0(x)\n"
    ),
    "chained constants": lambda size: (
        "const C0 = 1\n" + _each("const C{k} = C{j} + 1\n", size, 1) + f"{HEAD}    x[0] = C{size}\n"
    ),
    "table": lambda size: f"const T = [{_each('{k}, ', size)}]\n{LOOP}        x[i] = T[i]\n",
    "fields": lambda size: (
        f"struct S:\n{_each('    f{k}: f32 = {k}' + chr(10), size)}"
        + f"{LOOP}        x[i] = S(f0=x[i]).f0\n"
    ),
    "errors": lambda size: HEAD + _each("    name{k} = nmae{k}\n", size),
}


def measure(source, launch=True):
    """The outcome, and the seconds that each step took."""
    times, x = {}, np.ones(4, np.float32)

    def timed(name, step):
        start = time.process_time()
        try:
            return step()
        finally:
            times[name] = round(time.process_time() - start, 2)

    try:
        module = timed("load", lambda: gk.compile(source))
        timed("dump", lambda: module.run.dump(x, 1, target="cuda"))
        timed("launch", lambda: launch and module.run(x, 1))
    except gk.CompileError as error:
        return {"outcome": error.diagnostics[0].message, "seconds": times}
    return {"outcome": "ran", "seconds": times}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="+", metavar="NAME=SIZE")
    parser.add_argument("--no-launch", action="store_true")
    parser.add_argument("--seconds", type=float, default=20, help="for each program")
    parser.add_argument("--megabytes", type=int, default=1000, help="more than at the start")
    options = parser.parse_args()
    measure(HEAD + "    x += sum(x)", not options.no_launch)  # imports, and opens the device
    held = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (held + (options.megabytes << 20),) * 2)
    for program in options.programs:
        name, size = program.split("=")
        signal.setitimer(signal.ITIMER_PROF, options.seconds)  # its signal ends the process
        result = measure((DOUBLING | LONG)[name](int(size)), not options.no_launch)
        print(json.dumps({"program": program, **result}), flush=True)


if __name__ == "__main__":
    main()
