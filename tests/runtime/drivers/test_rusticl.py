"""Mesa's Rusticl on llvmpipe, in processes of its own so that no other test sees it.

`GK_TEST_RUSTICL` names its library, if the system does not list it.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import harness
import pytest

LISTED = Path("/etc/OpenCL/vendors/rusticl.icd")
LIBRARY = os.environ.get("GK_TEST_RUSTICL") or (LISTED.exists() and LISTED.read_text().strip())

pytestmark = pytest.mark.skipif(
    not (LIBRARY and harness.selected(["rusticl"])),
    reason="Rusticl (Debian's mesa-opencl-icd) is missing, or is not in GK_TEST_DEVICES",
)

ZEROS = """
import gk, numpy as np
x = np.array([np.nan, -0.0], np.float32)
source = "kernel f(x: mut f32[2]):\\n    x[0] *= 0.0\\n    x[1] += 0.0"
gk.compile(source, device="{}").f(x)
print(x.tolist())
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "rusticl.icd").write_text(f"{LIBRARY}\n")
    env = {**os.environ, "OCL_ICD_VENDORS": str(tmp_path), "RUSTICL_ENABLE": "llvmpipe"}

    def run(*args):
        done = subprocess.run([sys.executable, *args], capture_output=True, text=True, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.mark.slow
def test_it_is_right_or_is_passed_over_with_the_reason(python):
    listing = python("-m", "gk", "devices")
    found = re.search(r"^(\S+) +llvmpipe.*\n(.*)", listing, re.MULTILINE)
    assert found, listing
    if ": broken" in found[0]:
        assert "wrong results" in found[2] and "use another device" in found[2]
        assert f"The default is {found[1]}." not in listing
    else:
        assert python("-c", ZEROS.format(found[1])).strip() == "[nan, 0.0]"


@pytest.mark.slow
def test_programs_need_neither_f64_nor_wide_atomics(python):
    out = python(Path(__file__).with_name("on_rusticl.py"))
    assert "True False" in out
    assert "narrow.gk:13: this line needs f64" in out
