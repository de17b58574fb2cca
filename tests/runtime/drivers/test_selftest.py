"""A driver that gives wrong answers is made to give right ones, or is passed over.

No test here needs a vendor's fault to be present, since that depends on the release and on the
processor. gk's printer is changed to write what a faulty compiler would make of the source.
"""

import re

import gk
import numpy as np
import pytest
from gk.runtime.drivers import intel, selftest
from runtime_helpers import python


def with_fault(device, op, code):
    """The words of `gk devices` on the device, where this operation on floats is this C."""
    out, _ = python(f"""
        from gk.cli import main
        from gk.codegen.c.arithmetic import Arithmetic, Code
        spell = Arithmetic._float
        def faulty(self, name, type, args):
            if name != {op!r}:
                return spell(self, name, type, args)
            return Code({code!r}.format(*(f"({{arg.text}})" for arg in args)))
        Arithmetic._float = faulty
        main(["devices"])
    """)
    return re.search(rf"^{device} .*(\n .*)*", out, re.MULTILINE)[0]


@pytest.mark.parametrize(
    ("op", "code", "reason"),
    [
        ("add", "({0} - {1})", "wrong results; reinstall"),
        ("mul", "({1} == 0.0f ? 0.0f : {0} * {1})", "ignores NaN"),
        ("add", "({1} == 0.0f ? {0} : {0} + {1})", "the sign of zero"),
        ("div", "({0} * (1.0f / {1}))", "does not round f32 division"),
    ],
)
def test_a_driver_with_wrong_arithmetic_is_passed_over(real_device, op, code, reason):
    words = with_fault(real_device, op, code)
    assert ": broken\n" in words and reason in words


def test_a_driver_that_flushes_subnormals_is_noticed(real_device):
    words = with_fault(real_device, "sub", "({1} < 1e-38f ? 0.0f : {0} - {1})")
    assert "broken" not in words and "flushes f32 subnormals" in words


def test_a_good_driver_passes_the_test_for_mesa(real_device):
    array = gk.zeros(selftest.SIZE, "f4", device=real_device)
    selftest.require_fixed_reductions(real_device._backend, array)
    assert np.asarray(array)[:3].view("u4").tolist() == [280, 300, 320]


# Intel's runtime

# Prints whether programs that the faulty passes get wrong are right.
PROGRAMS = """
        least = gk.compile(
            "kernel f(x: i32[n, 8, 4], y: mut i32[n]):\\n"
            "  for i in parallel(n): y[i] = min(~x[i])"
        ).f
        x, y = np.arange(64, dtype="i4").reshape(2, 8, 4), np.zeros(2, "i4")
        least(x, y)
        scale = gk.compile("kernel f(z: c64[n]) -> c64: return z[0] * c64(z[1].real)").f
        z = complex(scale(np.array([complex(np.inf, 1), 2], "c8")))
        lose = gk.compile(
            "kernel f(v: i16[n]) -> i16:\\n"
            "  left: i16 = 0\\n"
            "  for k in range(n): left -= v[k]\\n"
            "  return left"
        ).f
        left = [int(lose(np.ones(n, "i2"))) for n in (40, 2047)]
        print(y.tolist() == [-32, -64] and np.isnan(z.imag) and left == [-40, -2047])
"""


@pytest.fixture
def options(real_device):
    """Those that gk gives this release of Intel's runtime."""
    backend = real_device._backend
    if backend.kind != "opencl" or not intel.options_for(backend.handle):
        pytest.skip("needs a release of Intel's runtime that has the passes")
    return intel.options_for(backend.handle)


@pytest.mark.slow
def test_a_driver_that_started_before_gk_is_right(real_device):
    if real_device.backend != "opencl":
        pytest.skip("only an OpenCL driver takes options as it starts")
    early = """
        from gk.runtime.drivers.opencl import _library as cl
        contexts = [cl().Context(p.get_devices()) for p in cl().get_platforms()]
    """
    assert python(early + PROGRAMS, real_device)[0] == "True"
    # What that process left in the cache must not reach this one.
    unset = "        import os; assert 'CL_CONFIG_LLVM_OPTIONS' not in os.environ"
    assert python(PROGRAMS + unset, real_device) == ("True", "")


@pytest.mark.parametrize("option", ["inst-combine-complex", "vplan-enable-reduction-optimization"])
def test_each_faulty_pass_is_noticed(real_device, options, option):
    """The warning comes exactly where the test kernels show the fault."""
    if f"-{option}=false" not in options:
        pytest.skip("this release lacks the pass")
    code = """
        from gk.runtime.drivers import selftest
        absent = selftest.intel_faults_absent
        selftest.intel_faults_absent = lambda *args: print(found := absent(*args)) or found
    """
    out, errors = python(code + PROGRAMS, real_device, CL_CONFIG_LLVM_OPTIONS=f"-{option}=true")
    assert out.endswith("\nTrue")
    assert ("False" in out) == ("without its optimiser" in errors)


def test_a_release_that_is_not_listed_is_tested_too(real_device, options):
    code = (
        "        from gk.runtime.drivers import intel; intel.options_for = lambda device: []"
        + PROGRAMS
    )
    out, errors = python(code, real_device)
    assert out == "True"
    if errors:
        advice = re.search('this release .* Set CL_CONFIG_LLVM_OPTIONS="(.*)"', errors)
        assert python(code, real_device, CL_CONFIG_LLVM_OPTIONS=advice[1]) == ("True", "")


def test_a_fault_that_outlasts_the_optimiser_rules_the_device_out(real_device, options):
    out, _ = python(f"""
        from gk.runtime.drivers import selftest
        selftest.intel_faults_absent = lambda *args: [True, True, False]
        try:
            gk.device("{real_device}")
        except gk.DeviceError as error:
            print(error)
    """)
    assert "it gives wrong results" in out and "CL_CONFIG_LLVM_OPTIONS" in out
