"""Fixtures that run a test on every device present.

`GK_TEST_DEVICES` narrows them to the ids that match any of its comma-separated substrings or globs,
as in `GK_TEST_DEVICES=reference,cuda`. `pytest --collect-only` shows the ids.

PoCL compiles slowly. Where another CPU driver runs the same tests, PoCL takes only those that are
most about the driver, unless `GK_TEST_DEVICES` is set. `make test-all` sets it to `*`.
"""

import gc
import os
import shutil
import tempfile

# Checks the IR after every compiler pass. Set before gk is imported; subprocesses inherit it.
os.environ["GK_VERIFY"] = "1"

import harness
import pytest
from hypothesis import HealthCheck, settings

# An example that compiles a kernel is slow once, and a device is not state to reset between them.
settings.register_profile(
    "gk",
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("gk")

ON_EVERY_DRIVER = (
    *("-arithmetic/floats", "-arithmetic/integers", "-basics/", "-regressions/", "-scatters/"),
    *("-reductions/builtin", "-safety/", "in_a_vector", "test_the_recorded"),
    *("test_cases.py", "test_device_limits.py", "test_digest.py", "test_fuzz.py"),
    *("test_arrays.py", "test_exchange.py", "test_processes.py", "test_streams.py"),
)
ON_EVERY_TWIN = ("regressions/groups",)


def pytest_configure(config):
    for name in ("GK_DEVICE", "GK_SCHEDULE", "GK_SANITIZE"):
        os.environ.pop(name, None)
    # Or PoCL compiles each kernel a second time, for its group size.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the folder
        folder = os.environ["GK_CACHE_DIR"] = tempfile.mkdtemp(prefix="gk-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(config, items):
    # Compiling makes many small objects, and few cycles.
    gc.freeze()
    gc.set_threshold(50_000)
    if os.environ.get("GK_TEST_DEVICES"):
        return
    slow = [n for n, d in harness.real_devices().items() if harness.is_slow(d)]
    kept = dict.fromkeys(slow, ON_EVERY_DRIVER)
    kept |= {name.replace("-cpu", "-twin"): ON_EVERY_TWIN for name in slow}

    def is_spared(item):
        return any(n in item.name and not any(p in item.nodeid for p in kept[n]) for n in kept)

    config.hook.pytest_deselected(items=list(filter(is_spared, items)))
    items[:] = [item for item in items if not is_spared(item)]


def pytest_generate_tests(metafunc):
    for fixture, find in harness.DEVICE_SETS.items():
        if fixture in metafunc.fixturenames:
            names = harness.selected(find())
            metafunc.parametrize(fixture, names, indirect=True, ids=names)


def _lookup(request):
    return harness.DEVICE_SETS[request.fixturename]()[request.param]


@pytest.fixture
def device(request):
    """The interpreter, each OpenCL driver (a CPU's under both schedules), and CUDA."""
    return _lookup(request)


@pytest.fixture
def real_device(request):
    """Each driver once, as a user gets it: no interpreter and no twins."""
    return _lookup(request)


@pytest.fixture
def small_device(request):
    """Twins with tiny limits, so that small inputs reach the paths for large ones."""
    return _lookup(request)


@pytest.fixture
def any_device(request):
    """Each `device` and `small_device`, and twins that run the other of plain and tuned code."""
    return _lookup(request)


@pytest.fixture
def cuda_device(request):
    """The test is skipped without CUDA."""
    return _lookup(request)
