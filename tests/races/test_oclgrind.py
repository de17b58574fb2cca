"""Oclgrind finds no race or bad access in the library's kernels under the GPU schedule."""

import os
import re
import shutil
import subprocess
import sys

import harness
import pytest
import workload

pytestmark = pytest.mark.skipif(
    not (shutil.which("oclgrind") and harness.selected(["oclgrind"])),
    reason="Oclgrind is missing, or is not in GK_TEST_DEVICES",
)

# A float atomic starts from a guess, which its compare-and-swap then tests.
GUESS = "seen = *(volatile "

OCLGRIND = ["oclgrind", "--data-races", "--uniform-writes", "--max-errors", "100000"]
# Its optimiser brings in intrinsics that its simulator lacks.
OCLGRIND += ["--num-threads", "1", "--build-options", "-cl-opt-disable"]


def reports(part, folder):
    """Oclgrind exits with 0 whatever it finds, so this reads its log."""
    log = folder / "oclgrind.log"
    done = subprocess.run(
        [*OCLGRIND, "--log", log, sys.executable, workload.__file__, part],
        capture_output=True,
        text=True,
        env={**os.environ, "GK_DEVICE": "opencl:gpu"},
    )
    found = [text for text in re.split(r"\n(?=\S)", log.read_text()) if text.strip()]
    assert f"{part} ran on Oclgrind" in done.stdout, "".join([done.stderr, *found[:3]])
    return [text for text in found if not (GUESS in text and "atomic_cmpxchg" in text)]


@pytest.mark.slow
@pytest.mark.parametrize("part", [part.__name__ for part in workload.PARTS])
def test_the_library_is_clean(part, tmp_path):
    assert reports(part, tmp_path)[:3] == []


@pytest.mark.slow
def test_the_tiles_in_shared_memory_are_clean():
    """Oclgrind reports to standard error, which is otherwise empty."""
    tests = ["-qs", harness.ROOT / "tests" / "codegen" / "test_tiles.py"]
    tests += ["-k", "wider or transposes or sparse or even or pairs"]
    done = subprocess.run(
        [*OCLGRIND, sys.executable, "-m", "pytest", *tests],
        capture_output=True,
        text=True,
        env={**os.environ, "GK_TEST_DEVICES": "tuned-opencl"},
    )
    assert (done.returncode, done.stderr[:2000]) == (0, ""), done.stdout


@pytest.mark.slow
def test_a_planted_race_is_found(tmp_path):
    found = reports("planted", tmp_path)
    for memory, line in (("local", 6), ("global", 8)):
        races = [text for text in found if f"data race at {memory} memory" in text]
        assert any(re.search(rf"At line {line} .* of planted\.gk", text) for text in races)


@pytest.mark.slow
def test_a_planted_stray_read_is_found(tmp_path):
    assert "Invalid read of size 4" in reports("stray", tmp_path)[0]
