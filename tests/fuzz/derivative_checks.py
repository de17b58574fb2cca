"""Checks the derivatives of generated programs, for as long as you like.

    python tests/fuzz/derivative_checks.py --first 0 --count 3000 --device reference

Each program is differentiated by all its floats. With every float made `f64`, forward mode must
agree with central differences wherever those are smooth, and reverse mode with forward mode, by
`<J v, w> = <v, J^T w>`. One program in four keeps its own types, and gets only the second check.
"""

import argparse
import os
import re
import sys
import traceback
from collections import Counter
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

import gk
import numpy as np
from calls import calls
from derivative_programs import program
from generator import Seeded, generate

WIDER = {"f16": "f64", "f32": "f64", "c64": "c128"}
FAILURES = (gk.BoundsError, gk.KernelAssertionError, ValueError)
MOST_ELEMENTS = 3000


def widened(given):
    def wide(text):
        return re.sub(r"\b(f16|f32|c64)\b", lambda found: WIDER[found[0]], text)

    arrays = tuple((name, wide(type), shape) for name, type, shape in given.arrays)
    options = given.options | {"precision": "double"}
    return replace(given, source=wide(given.source), arrays=arrays, options=options)


def floats(value):
    """Views of all the real floats in an array, field by field."""
    if value.dtype.names:
        return [part for name in value.dtype.names for part in floats(value[name])]
    return {"f": [value], "c": [value.real, value.imag]}.get(value.dtype.kind, [])


def flat(values):
    parts = [part.astype(np.float64).ravel() for v in values for part in floats(np.asarray(v))]
    return np.concatenate([np.zeros(0), *parts])


def shaped(numbers, models):
    """Arrays like `models`, whose floats are `numbers` and whose other fields are theirs."""
    made, used = [np.array(model) for model in models], 0
    for part in (part for array in made for part in floats(array)):
        part[...] = numbers[used : used + part.size].reshape(part.shape)
        used += part.size
    return made


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def plain(value):
    return value if value.ndim else value[()]


class Check:
    def __init__(self, seed, device):
        self.seed, self.rng, self.counts = seed, np.random.default_rng(seed), Counter()
        self.program, self.wide = generate(Seeded(seed)), seed % 4 != 3
        if self.wide:
            try:
                self.module = gk.compile((wide := widened(self.program)).source, **wide.options)
                self.program = wide
            except gk.CompileError:  # it has a bitcast, say
                self.wide = False
        options = self.program.options | {"checks": True, "device": device}
        self.module = gk.compile(self.program.source, **options)
        self.names = [name for name, _, _ in self.program.arrays] + [*self.program.scalars]
        arrays = enumerate(self.names[: len(self.program.arrays)])
        self.written = [k for k, name in arrays if name not in self.program.read_only]
        self.source, self.limit = self.program.source, None

    def arguments(self):
        """The smallest arguments with which the program runs, with ordinary floats."""
        drawn = [c for k in range(12) for c in calls(self.program, self.module, self.seed + k, 1)]
        sizes = [sum(np.prod(view.shape) for view in call.views) for call in drawn]
        order = sorted(range(len(drawn)), key=lambda k: (sizes[k] < 20, sizes[k]))
        for k in (k for n, k in enumerate(order[:6]) if n == 0 or sizes[k] <= MOST_ELEMENTS):
            call = drawn[k]
            args = [view.of(whole) for view, whole in zip(call.views, call.wholes, strict=True)]
            args += call.scalars
            args[self.names.index("r")] = (
                np.float64(1) if "r: f64" in self.program.source else np.float32(1)
            )
            args = shaped(self.rng.standard_normal(len(flat(args))), args)
            try:
                return args, self.run(args)
            except FAILURES:
                continue
        return None, None

    def run(self, args):
        args = [np.array(arg) for arg in args]
        results = self.module.run(*map(plain, args))
        mutable = [args[k] for k in self.written]
        return (*(() if results is None else as_tuple(results)), *mutable)

    def __call__(self):
        args, outputs = self.arguments()
        if args is None:
            return "fails"
        chosen = [k for k, arg in enumerate(args) if floats(arg)]
        if self.rng.random() < 0.25:
            chosen = [k for k in chosen if self.rng.random() < 0.5] or chosen
        wrt = tuple(self.names[k] for k in chosen)
        inputs, given = [args[k] for k in chosen], list(map(plain, args))
        tangents = shaped(self.rng.standard_normal(len(flat(inputs))), inputs)
        named = dict(zip(wrt, map(plain, tangents), strict=True))
        again, changes = map(as_tuple, gk.jvp(self.module.run, *given, tangents=named))
        values, slopes = flat(outputs), flat(changes)
        if self.wide:
            np.testing.assert_allclose(flat(again), values, 1e-9, 1e-9, err_msg="the outputs")
            self.differences(self.run, args, chosen, flat(tangents), values, slopes)

        # Outputs that are not finite get no weight, and so must not reach the gradient.
        usable = np.isfinite(values) & (abs(slopes) < (1e12 if self.wide else 1e3))
        weights = self.rng.standard_normal(len(slopes)) / (1 + abs(slopes))
        cotangents = shaped(np.where(usable, weights, 0), outputs)
        gradients = flat(self.gradients(given, wrt, list(map(plain, cotangents))))
        forward, reverse = (
            np.where(usable, slopes, 0) * flat(cotangents),
            gradients * flat(tangents),
        )
        if not np.isfinite(reverse).all():
            return "not finite"  # as where infinite slopes cancel, in `acos(x / x)`
        scale = abs(forward).sum() + abs(reverse).sum()
        tolerance = 1e-8 if self.wide else 0.05 if "f16" in self.source else 1e-3
        if abs(forward.sum() - reverse.sum()) > tolerance * (scale + 1e-3):
            self.fail(f"forward mode gives {forward.sum()}, and reverse mode {reverse.sum()}")
        return "agrees" if scale else "has no slope"

    def gradients(self, args, wrt, cotangents):
        """With a limit, it is raised until it is enough."""
        while True:
            try:
                return gk.vjp(self.module.run, *args, wrt=wrt, memory_limit=self.limit)[1](
                    *cotangents
                )
            except ValueError as error:
                if "memory_limit" not in str(error):
                    raise
                self.limit += self.limit // 2

    def fail(self, message):
        raise AssertionError(message)

    def differences(self, run, args, chosen, direction, values, slopes):
        inputs = [args[k] for k in chosen]

        def quotient(step):
            moved = dict(zip(chosen, shaped(flat(inputs) + step * direction, inputs), strict=True))
            return (flat(run([moved.get(k, arg) for k, arg in enumerate(args)])) - values) / step

        try:
            right, left, far = quotient(1e-6), quotient(-1e-6), quotient(7e-6)
        except FAILURES:
            return
        middle = (right + left) / 2
        room = 1e-3 * abs(middle) + 1e-8 * (1 + abs(values))
        smooth = (abs(right - left) < room) & (abs(far - middle) < room)
        self.counts["differences"] += int((smooth & (middle != 0)).sum())
        wrong = smooth & ~(abs(slopes - middle) < 2 * room)
        wrong &= np.isfinite(slopes) | (middle != 0)  # as in `1 / (x / 0)`, which has no slope
        wrong &= abs(middle) < 1e7 * (1 + abs(slopes))  # else it is stairs, as in `int(x * 1e9)`
        if wrong.any():
            k = int(np.argmax(wrong))
            self.fail(f"float {k} of the outputs has slope {slopes[k]}, but moves at {middle[k]}")


class HardCheck(Check):
    """For derivative_programs.py. Half get so little memory that loops take checkpoints."""

    def __init__(self, seed, device):
        self.seed, self.rng, self.counts = seed, np.random.default_rng(seed), Counter()
        self.source, self.wide = program(seed), True
        self.module = gk.compile(self.source, precision="double", device=device)
        self.names = ["x", "w", "z", "u", "v", "g", "r", "p", "steps"]
        self.written = [3, 4, 5]

    def arguments(self):
        n, m = int(self.rng.integers(3, 6)), int(self.rng.choice([3, 4, 5, 5, 5, 5, 5, 35]))
        args = [np.zeros(shape) for shape in [(n, m), m, n, (n, m), (n, m), m, ()]]
        args += [np.zeros((), self.module.P.dtype), np.array(self.rng.integers(0, 6))]
        args = shaped(self.rng.uniform(-1, 1, len(flat(args))), args)
        self.limit = 8 * n * m * 8 if self.seed % 2 else None
        if self.seed % 3 == 0:
            self.second_order(args)
        return args, self.run(args)

    def second_order(self, args):
        """Compares a Hessian-vector product with differences of the gradient."""
        wrt, inputs = tuple(self.names[:-1]), args[:-1]
        gradient = gk.grad(self.module.total, wrt)
        tangents = shaped(self.rng.standard_normal(len(flat(inputs))), inputs)
        named = dict(zip(wrt, map(plain, tangents), strict=True))
        values, slopes = map(flat, gk.jvp(gradient, *map(plain, args), tangents=named))
        chosen = range(len(inputs))
        self.differences(
            lambda moved: gradient(*map(plain, moved)), args, chosen, flat(tangents), values, slopes
        )


def check(seed, device, counts, kind=Check):
    """Adds the outcome to `counts`. A disagreement is an AssertionError."""
    with np.errstate(all="ignore"):
        try:
            case = kind(seed, device)
        except gk.CompileError:  # the generator's own mistake
            counts["fails"] += 1
            return None
        try:
            counts[case()] += 1
        except gk.CompileError as error:
            counts["refused"] += 1
            return error
        finally:
            counts.update(case.counts)
    return None


def main():
    os.environ["GK_VERIFY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--device", default="reference")
    parser.add_argument("--show", action="store_true", help="print each program")
    parser.add_argument("--hard", action="store_true", help="those of derivative_programs.py")
    args, counts = parser.parse_args(), Counter()
    kind = HardCheck if args.hard else Check
    for seed in range(args.first, args.first + args.count):
        if args.show:
            print(kind(seed, args.device).source)
        try:
            if error := check(seed, args.device, counts, kind):
                print(f"{seed}: {error if args.show else error.diagnostics[0].message}", flush=True)
        except Exception as error:
            counts["WRONG"] += 1
            place = traceback.extract_tb(error.__traceback__)[-1]
            text = traceback.format_exc() if args.show else f"{error!r:.300} in {place.name}"
            print(f"{seed}: {text}", flush=True)
    print(dict(counts))
    return counts["WRONG"] > 0


if __name__ == "__main__":
    sys.exit(main())
