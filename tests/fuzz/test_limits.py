"""Extreme programs run or are refused by a named limit, in seconds and in bounded memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import harness
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")

REFUSALS = {
    **dict.fromkeys(
        ["scalars", "integers", "host", "broadcast", "asserts", "literal"],
        "limit of 2,000,000 operations",
    ),
    **dict.fromkeys(["arrays", "mut", "tuples", "const parameter"], "limit of 2000 inlined calls"),
    **dict.fromkeys(["constant", "endless", "huge"], "limit of 100,000 steps"),
    **dict.fromkeys(["constants", "joined"], "limit of 10,000 items"),
    "structs": "limit of 10,000 fields",
    "tables": "limit of 16 axes",
    "powers": "too large for any type",
}


def measured(*programs):
    """The results by program. It fails if one passes a cap, or gives a traceback."""
    device = harness.default_cpu() or "reference"
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("extremes.py"), *programs],
        capture_output=True,
        text=True,
        env={**os.environ, "GK_DEVICE": str(device)},
    )
    assert done.returncode == 0, (
        f"it ended with {done.returncode} after\n{done.stdout}{done.stderr}"
    )
    return {result["program"]: result for result in map(json.loads, done.stdout.splitlines())}


@pytest.mark.slow
def test_thirty_doublings():
    from extremes import DOUBLING

    results = measured(*(f"{name}=30" for name in DOUBLING), "scalars=17", "structs=11")
    for name in DOUBLING:
        assert REFUSALS.get(name, "ran") in results[f"{name}=30"]["outcome"], name
    assert results["scalars=17"]["outcome"] == results["structs=11"]["outcome"] == "ran"


@pytest.mark.slow
def test_time_grows_in_step_with_the_source():
    """Four times the source would take sixteen times as long if any pass were quadratic."""
    from extremes import LONG

    sizes = dict.fromkeys(LONG, (100, 400)) | {"table": (4000, 16000), "and": (50, 200)}
    results = measured("--no-launch", *(f"{name}={n}" for name in LONG for n in sizes[name]))
    for name in LONG:
        short, long = (results[f"{name}={n}"] for n in sizes[name])
        assert long["outcome"] == ("the name `nmae0` is not defined" if name == "errors" else "ran")
        assert sum(long["seconds"].values()) < 8 * sum(short["seconds"].values()) + 0.3, name


@pytest.mark.slow
def test_a_flat_sum_of_5000_terms_runs():
    results = measured("sum=5000", "array sum=5000", "--seconds=60")
    assert [result["outcome"] for result in results.values()] == ["ran", "ran"]
