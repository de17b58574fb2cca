"""Generated programs reach every pass. This only lowers them, so no driver compiles anything."""

import gk
import harness
import pytest
from calls import calls
from generator import Seeded, generate
from passes import PASSES, watching

# An idiom, a schedule, and the passes that a few of its programs must reach between them.
EXPECTED = [
    ("product", "gpu", {"products"}),
    ("product", "cpu", {"jam on a CPU"}),
    ("transpose", "gpu", {"transposes"}),
    ("transpose", "cpu", {"transposes on a CPU"}),
    ("sparse_rows", "gpu", {"ragged terms", "deferred checks"}),
    ("nested_rows", "gpu", {"ragged groups"}),
    ("long_rows", "gpu", {"even terms", "common terms", "registers"}),
    ("filter", "gpu", {"specialise", "unroll", "scratch"}),
    ("window", "cpu", {"hoisted checks", "shared checks"}),
    ("sweep", "gpu", {"jam on a GPU"}),
    ("short_rows", "gpu", {"short rows", "wide accesses"}),
    ("wide_stencil", "gpu", {"boxes"}),
    ("integrate", "cpu", {"copied views"}),
    ("normalise", "gpu", {"row fusion", "short inner loops", "bundled warps"}),
    ("nearest", "gpu", {"one thread"}),
    ("distances", "gpu", {"tiled reductions"}),
]


def test_every_pass_is_expected():
    assert set().union(*(passes for _, _, passes in EXPECTED)) == set(PASSES)


@pytest.mark.parametrize(("idiom", "schedule", "passes"), EXPECTED)
def test_an_idiom_reaches_its_passes(idiom, schedule, passes):
    if not (cpu := harness.default_cpu()):
        pytest.skip("it needs a CPU's driver")
    device = cpu._with_target(schedule=schedule, tuned_from=0, shuffles=schedule == "gpu")
    with watching() as reached:
        for seed in range(30):
            program = generate(Seeded(seed), idiom)
            module = gk.compile(program.source, **program.options)
            (call,) = calls(program, module, seed, 1)
            wholes = (gk.asarray(whole, device=device) for whole in call.wholes)
            views = [view.of(whole) for view, whole in zip(call.views, wholes, strict=True)]
            module.run.explain(*views, *call.scalars)
            if passes <= reached:
                return
    assert passes - reached == set()
