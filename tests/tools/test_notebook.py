"""The `%%gk` magic, in a real IPython kernel."""

import json
import sys

import pytest

manager = pytest.importorskip("jupyter_client.manager")
pytest.importorskip("ipykernel")

SCALE = """
const BIAS = 1
uniform gain: real = 2

struct Pair:
    a: real
    b: real

kernel scale(x: real[n], p: Pair) -> real[n]:
    return gain * p.a * x + BIAS
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def cell(folder):
    """Runs a cell, and gives all that the notebook would show, marked if it failed."""
    spec = folder / "kernels" / "gk-test"
    spec.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "gk"}))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
            patch.setenv(name, str(folder))
        patch.setenv("GK_DEVICE", "reference")
        kernel, client = manager.start_new_kernel(kernel_name="gk-test", cwd=folder)

    def run(code):
        shown = []

        def note(message):
            content = message["content"]
            shown.extend(content.get("traceback", ()))
            shown.extend([content["text"]] if "text" in content else [])
            shown.extend(content.get("data", {}).values())

        reply = client.execute_interactive(code, output_hook=note, stop_on_error=False, timeout=120)
        return "FAILED: " * (reply["content"]["status"] != "ok") + "".join(shown).strip()

    try:
        assert run("import gk, numpy as np\n%load_ext gk") == ""
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_kernels_and_structs_land_in_the_namespace(cell):
    assert cell("BIAS = 'mine'\nx = np.float32([1, 2])") == cell(f"%%gk{SCALE}") == ""
    assert cell("print(scale(x, Pair(3, 0)), BIAS)") == "[ 7. 13.] mine"
    assert cell(f"%%gk{SCALE.replace('+ BIAS', '- BIAS')}") == ""
    assert cell("print(scale(x, Pair(3, 0)))") == "[ 5. 11.]"


@pytest.mark.parametrize("gap", [" ", ", "])
def test_options_and_the_whole_module(cell, gap):
    assert cell("bias = 10") == ""
    options = gap.join(["m", 'precision="double"', 'constants={"BIAS": bias + 1}', "checks=False"])
    assert cell(f"%%gk {options}{SCALE}") == ""
    assert (
        cell("m.gain = 1\ny = scale(np.ones(1), Pair(3, 0))\nprint(y, y.dtype)") == "[14.] float64"
    )


def test_a_cell_imports_files_and_pickles(cell, folder):
    (folder / "util.gk").write_text("def twice(x: int):\n    return 2 * x\n")
    assert cell("%%gk\nfrom util import twice\nkernel f(x: int) -> int:\n    return twice(x)") == ""
    (folder / "util.gk").unlink()
    assert cell("import pickle\nprint(pickle.loads(pickle.dumps(f))(21))") == "42"


def test_an_error_is_gks_own_message(cell):
    assert cell("%%gk\nkernel g(speed: f32) -> f32:\n    return speed") == ""
    assert cell("%%gk\nkernel g(speed: f32) -> f32:\n    return sped").splitlines() == [
        "FAILED: <cell>:3:12: error: the name `sped` is not defined",
        "    3 |     return sped",
        "      |            ^^^^",
        "   help: did you mean `speed`?",
    ]
    assert cell("print(g(2))") == "2.0"


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("--precision double", "cannot read"),
        ("constants={", "cannot read"),
        ("precison='double'", "no option 'precison'; it has name, device, precision"),
        ("precision=double", "'double' is not defined"),
        ("precision='half'", "precision must be one of"),
        ("constants={'BAIS': 1}", "did you mean `BIAS`"),
        ("device='abacus'", "abacus"),
        ("scale", "needs another name"),
    ],
)
def test_wrong_options(cell, options, text):
    shown = cell(f"%%gk {options}{SCALE}")
    assert shown.startswith("FAILED: %%gk") and text in shown and "\n" not in shown
