"""Clang compiles the library's kernels for an AMD GPU. Nothing runs on one."""

import shutil
import subprocess
from pathlib import Path

import harness
import pytest
import workload
from gk.codegen import lower
from gk.codegen.target import Target

# An Instinct MI200's limits, with the variants for large inputs.
GFX90A = Target("opencl", units=104, shared_limit=65536, constant_limit=2**30, tuned_from=0)

# As Debian 12 has them. The device libraries are bitcode, which must suit the release of Clang.
CLANG = shutil.which("clang-15")
BITCODE = list(Path("/usr/lib").glob("*-linux-gnu/amdgcn/bitcode"))

pytestmark = pytest.mark.skipif(
    not (CLANG and BITCODE and harness.selected(["amd"])),
    reason="clang-15 or rocm-device-libs is missing, or amd is not in GK_TEST_DEVICES",
)


def compile_for_amd(source):
    command = [CLANG, "-x", "cl", "-cl-std=CL1.2", "-cl-fp32-correctly-rounded-divide-sqrt", "-w"]
    command += ["-target", "amdgcn-amd-amdhsa", "-mcpu=gfx90a", "-O2", "-S", "-o", "-", "-"]
    command += [f"--rocm-device-lib-path={BITCODE[0]}"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ".amdhsa_kernel gk_kernel_" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("part", workload.PARTS, ids=lambda part: part.__name__)
def test_the_library_compiles(part, monkeypatch):
    """Another device runs the workload, and each loop that it compiles is compiled for AMD too."""
    if not (devices := harness.real_devices()):
        pytest.skip("it takes a driver to run the workload")
    usual, sources = lower.lower, set()

    def for_both(site, target, math, sample, choices):
        sources.add(usual(site, GFX90A, math, sample).source)
        return usual(site, target, math, sample, choices)

    monkeypatch.setattr(lower, "lower", for_both)
    # The library picks its kernels by the schedule. A new target has no variants yet.
    part(
        next(iter(devices.values()))._with_target(
            schedule="gpu", units=200 + workload.PARTS.index(part)
        )
    )
    assert sources
    for source in sources:
        compile_for_amd(source)
