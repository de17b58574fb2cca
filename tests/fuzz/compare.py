"""Runs a generated program on a device and as Python on NumPy, which must agree bit for bit.

Where the manual does not specify the bits, the interpreter stands in for Python.
"""

import collections
import contextlib
import functools
from dataclasses import dataclass, replace
from unittest import mock

import gk
import harness
import passes
from calls import calls
from generator import generate
from gk.codegen import lower
from gk.codegen.choices import Choices
from gk.codegen.planning import planner
from gk.runtime.drivers import nvrtc
from gk.runtime.drivers.opencl import OpenCL
from oracle import FAILURES, Oracle, Unspecified

CALLS = 5
# If several checks fail, timing decides which is reported.
REPORTS = (gk.BoundsError, gk.KernelAssertionError, ValueError)
LIMITS = {
    "usual": {},
    "wide": {"index_limit": 1},  # 64-bit indices
    "small": {k: v for k, v in harness.SMALL_LIMITS.items() if k != "tuned_from"},
    # These keep 32-bit indices and some shared memory, without which there are no tiles.
    "few threads": {"group_limit": 32, "grid_limit": (3, 2, 2)},
    "little room": {"shared_limit": 8192, "grid_limit": (2, 2, 2)},
}


def driver(device):
    if device.backend == "reference":
        return "reference"
    if device.backend == "cuda" or device.is_gpu:
        return "cuda" if device.backend == "cuda" else "opencl-gpu"
    platform = device._backend.handle.platform.name
    return "pocl" if "Portable" in platform else platform.split("(")[0].split()[0].lower()


@dataclass(frozen=True)
class Settings:
    """How a program is compiled. Each is compiled in only one way, as that is most of its cost."""

    schedule: str  # on a CPU
    limits: str
    tuned: bool
    fused: bool
    driver_optimises: bool  # which makes a build several times as long
    builds: int  # how many of the calls may compile new variants
    candidate: int  # 0 for the usual choices, or else which of a variant's alternatives to take

    @classmethod
    def draw(cls, choices):
        def pick(*options):
            return options[choices.below(len(options))]

        return cls(
            pick("cpu", "gpu", "gpu"),
            pick(*["usual"] * 3, "wide", "small", "few threads", "little room"),
            pick(*[True] * 5, False),
            pick(True, True, True, True, False),
            pick(False, False, True),
            pick(*[1] * 9, 2),
            pick(*[0] * 6, *range(1, 7)),
        )


class _NeedsVariant(Exception):
    pass


class Case:
    """A program, how to compile it, and the seed of its arguments."""

    def __init__(self, choices):
        self.settings, self.seed = Settings.draw(choices), choices.below(1 << 16)
        self.program = generate(choices)
        self._wanted = {}

    def __repr__(self):
        return f"{self.program.source}# {self.program.options}, {self.settings}, seed {self.seed}"

    @functools.cached_property
    def module(self):
        return gk.compile(self.program.source, **self.program.options)

    @property
    def is_rightly_refused(self):
        """About one program in a thousand drops a copy that it changed, or has a literal 0 % 0."""
        try:
            return self.module is None
        except gk.CompileError as error:
            if not any(why in str(error) for why in ("is never read", "literals divides by zero")):
                raise
            return True

    @functools.cached_property
    def oracle(self):
        return Oracle(self.program.source, self.program.options["precision"])

    @functools.cached_property
    def checked(self):
        if self.program.options["checks"]:
            return self.module
        return gk.compile(self.program.source, **self.program.options | {"checks": True})

    @functools.cached_property
    def calls(self):
        return list(calls(self.program, self.module, self.seed, CALLS))

    def twin(self, device):
        if device.backend == "reference":
            return device
        settings = self.settings
        fields = {**LIMITS[settings.limits], "tuned_from": 0 if settings.tuned else 2**40}
        # PoCL can take minutes over barriers in a random program's branches.
        if not device.is_gpu and (driver(device) != "pocl" or self.program.straight):
            fields["schedule"] = settings.schedule
        return device._with_target(**fields)

    def wanted(self, number):
        """A call's judge, "oracle" or "interpreter", and the results or error that it gives."""
        if number not in self._wanted:
            self._wanted[number] = self._judge(self.calls[number])
        return self._wanted[number]

    def _judge(self, call):
        # Both scatters and contraction depend on what gk can prove, which the oracle does not know.
        if not (self.program.scatters_floats or self.program.options["contract"]):
            try:
                return "oracle", call.run_as_python(self.oracle)
            except FAILURES as error:
                return "oracle", error
            except Unspecified:
                pass
        return "interpreter", self._interpreted(call)

    def _interpreted(self, call):
        return _outcome(call, self.checked, gk.device("reference"))

    def check(self, device, optimise=False):
        """Runs the calls on the device, and raises if one differs from its judge.

        Returns how many agreed with the "oracle", how many with the "interpreter", and how many
        "reported" a failed check on both sides. `optimise` keeps the driver's optimiser on.
        Afterwards `reached` names the passes that acted, and the alternatives that were taken.

        Only the first `settings.builds` calls may compile. A later call runs only if it passes the
        guard of a variant that is already compiled. If that guard lacks a condition, the call runs
        code that is wrong for it, and so exposes the omission.
        """
        settings, twin, counts = self.settings, self.twin(device), collections.Counter()
        plan = functools.partial(planner.plan, fuse=settings.fused)
        self.variants, self.reached = 0, set()
        if self.is_rightly_refused:
            return counts
        quick = not (optimise or settings.driver_optimises)
        with (
            mock.patch.object(planner, "plan", plan),
            _building(device, quick),
            passes.watching() as self.reached,
        ):
            for number, call in enumerate(self.calls):
                if not self.program.options["checks"] and self._fails(number):
                    continue
                try:
                    with self._lowering(counts.total() - counts["reported"] < settings.builds):
                        got = _outcome(call, self.module, twin)
                    self._compare(got, number)
                except _NeedsVariant:
                    continue
                except Exception as error:
                    error.add_note(f"on {driver(device)}, in call {number}: {call}")
                    raise
                counts["reported" if self._fails(number) else self.wanted(number)[0]] += 1
        return counts

    def _compare(self, got, number):
        judge, want = self.wanted(number)
        if difference := _difference(got, want, judge):
            if judge == "oracle":
                same = not _difference(self._interpreted(self.calls[number]), want, judge)
                difference += (
                    f"\nThe interpreter {'agrees' if same else 'disagrees'} with the oracle."
                )
            raise AssertionError(difference)

    def _lowering(self, allowed):
        usual = lower.lower

        def counted(*args):
            if not allowed:
                raise _NeedsVariant
            self.variants += 1
            if self.seed % 5 == 0:
                args = _as_if_after_many_sizes(*args)
            variant = usual(*args)
            if not self.settings.candidate or not variant.alternatives:
                return variant
            other = variant.alternatives[self.settings.candidate % len(variant.alternatives)]
            first = vars(Choices.usual(args[1]))
            changed = [name for name, value in vars(other).items() if value != first[name]]
            self.reached.add(f"other {' and '.join(changed)}")
            return usual(*args[:4], other)

        return mock.patch.object(lower, "lower", counted)

    def _fails(self, number):
        return isinstance(self.wanted(number)[1], Exception)


def _as_if_after_many_sizes(site, target, math, sample, *rest):
    """The arguments of `lower`, changed so that a site with loops gets a general variant."""
    earlier = tuple(dict.fromkeys(site.scalars, -size) for size in (1, 2, 3))
    return site, target, math, replace(sample, pinned=earlier), *rest


def _building(device, quick):
    if quick and device.backend == "cuda":
        usual = nvrtc.options
        return mock.patch.object(nvrtc, "options", lambda *a: [*usual(*a), "--Ofast-compile=max"])
    if quick and device.backend == "opencl" and not device.is_gpu:
        return mock.patch.object(OpenCL, "options", f"{OpenCL.options} -cl-opt-disable")
    return contextlib.nullcontext()


def _outcome(call, module, device):
    try:
        return call.run(module, device)
    except REPORTS as error:
        if "<source>:" not in str(error):
            raise  # not a check in the program
        return error


def _difference(got, want, judge):
    if isinstance(got, Exception) != isinstance(want, Exception):
        who, error = ("device", got) if isinstance(got, Exception) else (judge, want)
        return f"only the {who} reports {error!r}"
    try:
        if not isinstance(got, Exception):
            harness.assert_same(got, want, f"against the {judge}, result")
    except AssertionError as error:
        return str(error)
    return None
