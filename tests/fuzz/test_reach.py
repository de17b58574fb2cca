"""Generated programs reach every pass and every alternative schedule.

This only lowers them, so no driver compiles anything.
"""

import ast
from pathlib import Path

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
    ("nested_rows", "gpu", {"ragged groups", "capped counts"}),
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
    ("matrix_product", "gpu", {"products", "tiled reductions"}),
    ("matrix_product", "cpu", {"jam on a CPU"}),
    ("volume_stencil", "gpu", {"boxes", "quick indices"}),
    ("merge", "gpu", {"hoisted counters"}),
    ("merge", "cpu", {"hoisted counters"}),
    ("lookup", "gpu", {"narrow conversions"}),
    ("neighbours", "gpu", {"staged rows"}),
    ("deposit", "gpu", {"combined scatters"}),
]
# The choices that those programs must offer other values for. A campaign takes one at random.
OFFERED = {
    ("product", "cpu"): {"jam"},
    ("transpose", "gpu"): {"transposed_side"},
    ("transpose", "cpu"): {"transposed_side"},
    ("sparse_rows", "gpu"): {"staged_terms", "fetches_early"},
    ("nested_rows", "gpu"): {"squad_threads"},
    ("long_rows", "gpu"): {"stages_terms"},
    ("sweep", "gpu"): {"jam"},
    ("deposit", "gpu"): {"combines_scatters"},
    ("lookup", "gpu"): {"narrows_conversions"},
    ("normalise", "gpu"): {"bundled_warps"},
    ("matrix_product", "gpu"): {
        *("product_tiles", "tiles_reductions", "light_nodes", "threads", "heavy_threads")
    },
    ("volume_stencil", "gpu"): {"stencil_packs", "stencil_words", "tile_nodes"},
}
SLOW = {"matrix_product", "volume_stencil", "deposit"}


def test_every_pass_is_expected():
    # No idiom leads to a general variant: `compare.py` asks for one for every fifth program.
    assert {"general variants"}.union(*(passes for _, _, passes in EXPECTED)) == set(PASSES)


def test_every_alternative_is_expected():
    files = Path(gk.__file__).parent.glob("codegen/**/*.py")
    sources = (text for file in files if ".offer(" in (text := file.read_text()))
    nodes = (node for source in sources for node in ast.walk(ast.parse(source)))
    offers = (
        n for n in nodes if isinstance(n, ast.Call) and getattr(n.func, "attr", "") == "offer"
    )
    assert {word.arg for call in offers for word in call.keywords} == set().union(*OFFERED.values())
    assert set(OFFERED) <= {(idiom, schedule) for idiom, schedule, _ in EXPECTED}


@pytest.mark.parametrize(
    ("idiom", "schedule", "passes"),
    [pytest.param(*row, marks=[pytest.mark.slow] * (row[0] in SLOW)) for row in EXPECTED],
)
def test_an_idiom_reaches_its_passes(idiom, schedule, passes):
    if not (cpu := harness.default_cpu()):
        pytest.skip("it needs a CPU's driver")
    warps = dict.fromkeys(["shuffles", "matches"], schedule == "gpu")
    device = cpu._with_target(schedule=schedule, tuned_from=0, **warps)
    passes = passes | {f"offers {name}" for name in OFFERED.get((idiom, schedule), ())}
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
