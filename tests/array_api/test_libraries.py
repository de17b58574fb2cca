import os
import subprocess
import sys
from pathlib import Path

import harness
import pytest


@pytest.mark.slow
def test_scipy_and_scikit_learn_take_and_give_gk_arrays(real_device, tmp_path):
    if not real_device.is_gpu and real_device is not harness.default_cpu():
        pytest.skip("one CPU driver is enough")
    pytest.importorskip("sklearn")
    script = Path(__file__).with_name("libraries.py")
    env = os.environ | {"SCIPY_ARRAY_API": "1", "GK_DEVICE": str(real_device)}
    run = subprocess.run(
        [sys.executable, script], env=env, cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("agrees") == 8
