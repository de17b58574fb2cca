"""A schedule's choices change the generated source, and never a bit of a result."""

from dataclasses import replace
from pathlib import Path

import gk
import numpy as np
import pytest
from gk.codegen.choices import Choices
from gk.codegen.dump.typical import Typical
from gk.codegen.lower import lower
from gk.codegen.planning.planner import plan
from gk.codegen.target import GENERIC_CUDA
from gk.dsl.program import Program
from gk.dsl.signature import Options
from harness import ROOT, assert_same, compile_cuda

SOURCE = Path(__file__).with_name("schedules.gk").read_text()

SMALL = {
    "threads": 32,
    "heavy_threads": 16,
    "column_threads": 32,
    "long_reduction_threads": (64, 32),
    "pack_bytes": 8,
    "stencil_rows": 2,
    "stencil_box": (3, 2),
    "plain_rows": 3,
    "window_reach": 1,
    "one_group": 512,
    "most_partials": 5,
    "most_tile_partials": 3,
    "column_width": 1,
    "register_levels": 1,
    "held_bytes": 0,
    "chunks_per_core": 1,
    "cpu_columns": 24,
    "strip": 7,
    "unrolled_lane_nodes": 0,
    "copy_lengths": (20,),
    "groups_per_unit": 1,
    "unroll": 2,
}
LARGE = {
    "threads": 512,
    "column_threads": 256,
    "stencil_rows": 8,
    "plain_rows": 8,
    "tile_words": 160,
    "one_group": 2**20,
    "unroll_parts": True,
    "register_levels": 8,
    "chunks_per_core": 33,
    "cpu_columns": 512,
    "strip": 1000,
    "copy_turns": 64,
}


def random(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def calls():
    plane, tall = random(67, 132), random(1500, 136)
    yield "stencil", plane, plane - 1
    yield "box", random(13, 23, 36), random(13, 23, 36) - 1
    yield "every_kind", random(70001)
    yield "rows", tall.T, random(136), random(136)
    yield "normalise", random(5, 3000), random(5, 3000)
    yield "tally", random(20000), np.zeros(16, np.int32)


def run(device, remark):
    """The source and the results of each call. `remark` keeps the module from being reused."""
    module = gk.compile(f"{SOURCE}# {remark}\n", device=device)
    sources, results = [], []
    for name, *arrays in calls():
        kernel = getattr(module, name)
        sources.append(kernel.dump(*arrays))
        values = kernel(*arrays)
        results.append((*arrays, *(values if isinstance(values, tuple) else [values])))
    return sources, tuple(results)


@pytest.mark.parametrize("changes", [SMALL, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("schedule", ["gpu", "cpu"])
def test_other_choices_give_other_source_and_the_same_bits(
    real_device, schedule, changes, monkeypatch
):
    if real_device.is_gpu and schedule == "cpu":
        pytest.skip("a GPU never has the CPU's schedule")
    device = real_device._with_target(schedule=schedule, tuned_from=0)
    usual_sources, want = run(device, "usual")
    usual = Choices.usual
    monkeypatch.setattr(Choices, "usual", lambda target: replace(usual(target), **changes))
    sources, got = run(device, changes)
    assert sources != usual_sources
    assert_same(got, want)


def test_lower_takes_the_choices():
    program = Program.from_text(SOURCE, "schedules.gk", Options(), ROOT / "stdlib", None)
    kernel = program.specialise("box", program.sample_arguments("box", {}, {}))
    ((site, sample),) = Typical(plan(kernel)).launches
    usual = Choices.usual(GENERIC_CUDA)
    default, same, other = (
        lower(site, GENERIC_CUDA, "ieee", sample, choices)
        for choices in (None, usual, replace(usual, **SMALL))
    )
    assert default.source == same.source and hash(usual) == hash(replace(usual))
    assert [variant.entries[0].threads for variant in (default, other)] == [256, 32]
    assert "gk_load_f32x4(" in default.source and "gk_load_f32x2(" in other.source
    compile_cuda(other.source)


@pytest.mark.parametrize("change", [{"pack_bytes": 32}, {"pack_bytes": 12}, {"column_width": 3}])
def test_a_width_that_would_misalign_an_access_is_refused(change):
    with pytest.raises(ValueError, match="powers of two"):
        Choices(**change)
