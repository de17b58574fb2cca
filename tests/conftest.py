"""Fixtures that run a test on every device present, and the rules that keep that affordable.

`GK_TEST_DEVICES` narrows the devices to those whose names match one of its comma-separated
substrings or globs, as in `GK_TEST_DEVICES=reference,cuda`. `pytest --collect-only` lists them.

Much of a test's time goes to the driver's compiler. `pytest_collection_modifyitems`, `_marks` and
`unoptimised_twins` say what is left out for that reason. `make test-all` leaves out nothing.
"""

import gc
import os
import shutil
import signal
import tempfile
from unittest import mock

# Checks the IR after every compiler pass. Set before gk is imported; subprocesses inherit it.
os.environ["GK_VERIFY"] = "1"
# Hundreds of tests start a new Python. With no bytecode on disk, each would compile gk's source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import harness
import pytest
from gk.runtime.drivers.opencl import OpenCL
from hypothesis import HealthCheck, settings

# The first example to compile a kernel is slow, and the device fixtures need no reset between
# examples, so Hypothesis is told not to object to either.
settings.register_profile(
    "gk",
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("gk")

# Parts of the ids of the tests that a thinned driver runs: those most about the driver itself.
ON_EVERY_DRIVER = (
    *("-arithmetic/floats", "-arithmetic/integers", "-basics/", "-regressions/", "-scatters/"),
    *("-reductions/builtin", "-safety/", "in_a_vector", "test_the_recorded"),
    *("test_cases.py", "test_device_limits.py", "test_digest.py", "test_fuzz.py"),
    *("test_arrays.py", "test_exchange.py", "test_processes.py", "test_streams.py"),
)
# The same for its twin, which runs the GPU schedule.
ON_EVERY_TWIN = ("regressions/groups",)
# Folders whose tests are about the language or the host. See `_marks`.
NOT_ABOUT_SCHEDULES = ("language", "runtime", "array_api", "np", "docs", "tools")
SLOW_REPEAT = pytest.mark.slow("a repeat")


def pytest_addoption(parser):
    parser.addoption(
        "--optimise",
        action="store_true",
        help="keep a CPU driver's optimiser on under the GPU schedule, in every test",
    )
    parser.addoption(
        "--kernel-cache",
        metavar="FOLDER",
        help="keep the drivers' binaries here between runs, and not in a temporary folder",
    )


def pytest_configure(config):
    gc.set_threshold(500_000)  # few of the compiler's objects are garbage before the test ends
    # A shell's background job ignores Ctrl-C, and the tests that send one would then never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in ("GK_DEVICE", "GK_SCHEDULE", "GK_SANITIZE"):
        os.environ.pop(name, None)
    os.environ["GK_TUNE"] = "0"  # so that the code that a test runs does not depend on timing
    os.environ["GK_CACHE_IR"] = "0"  # so that the compiler runs, also in a test that patches it
    # Without this, PoCL compiles each kernel a second time, for its group size.
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
    if kept := config.getoption("--kernel-cache"):
        os.environ["GK_CACHE_DIR"] = os.path.abspath(kept)
    elif not hasattr(config, "workerinput"):  # xdist's workers inherit the folder
        folder = os.environ["GK_CACHE_DIR"] = tempfile.mkdtemp(prefix="gk-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(config, items):
    """Thins the tests of each CPU driver but the default one, and marks those that remain slow.

    Devices that `GK_TEST_DEVICES` asks for are never thinned.
    """
    if os.environ.get("GK_TEST_DEVICES"):
        return
    shares = {}
    for name, device in harness.real_devices().items():
        if harness.is_thinned(device):
            shares |= {name: ON_EVERY_DRIVER, name.replace("-cpu", "-twin"): ON_EVERY_TWIN}
    kept, dropped = [], []
    for item in items:
        share = next((shares[name] for name in shares if name in item.name), None)
        if share is None:
            kept.append(item)
        elif any(part in item.nodeid for part in share):
            item.add_marker("slow")
            kept.append(item)
        else:
            dropped.append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Collects the last test's garbage, and hides what is left from all later collections.

    Otherwise each full collection would search the IR of every program that a test has cached.
    """
    gc.collect()
    gc.freeze()
    return (yield)


@pytest.fixture(autouse=True)
def unoptimised_twins(request):
    """A CPU driver builds the GPU schedule without its optimiser, in a third of the time.

    Only tests run that schedule on a CPU, and they do so to test gk's code and not the driver's.
    The optimiser stays on for the long tests and the regressions, which do look for its faults.
    """
    test, usual = request.node, OpenCL._options
    optimise = request.config.getoption("--optimise")
    is_long = any(mark != SLOW_REPEAT.mark for mark in test.iter_markers("slow"))
    optimise = optimise or is_long or "regressions/" in test.name

    def options(backend, math):
        is_twin = not backend.is_gpu and backend.target.schedule == "gpu"
        return usual(backend, math) + (" -cl-opt-disable" if is_twin and not optimise else "")

    with mock.patch.object(OpenCL, "_options", options):
        yield


def pytest_generate_tests(metafunc):
    for fixture, find in harness.DEVICE_SETS.items():
        if fixture in metafunc.fixturenames:
            names = harness.selected(find())
            cases = [pytest.param(name, marks=_marks(metafunc.definition, name)) for name in names]
            metafunc.parametrize(fixture, cases, indirect=True, ids=names)


def _marks(test, device):
    """Tests that are not about schedules are slow on a CPU's twins, apart from `small-twin`."""
    is_repeat = device == "small-cpu" or (device.endswith("-twin") and device != "small-twin")
    folder = test.path.relative_to(harness.ROOT / "tests").parts[0]
    return [SLOW_REPEAT] if is_repeat and folder in NOT_ABOUT_SCHEDULES else []


def _lookup(request):
    return harness.DEVICE_SETS[request.fixturename]()[request.param]


@pytest.fixture
def device(request):
    """The interpreter, each OpenCL driver (a CPU's under both schedules), and CUDA."""
    return _lookup(request)


@pytest.fixture
def real_device(request):
    """Each driver once, as a user gets it: no interpreter, and no twins with altered targets."""
    return _lookup(request)


@pytest.fixture
def small_device(request):
    """Twins with tiny limits, so that small inputs reach the paths for large ones."""
    return _lookup(request)


@pytest.fixture
def any_device(request):
    """Each `device` and `small_device`, covering both the plain and the tuned code."""
    return _lookup(request)


@pytest.fixture
def tuned_device(request):
    """Each driver under each of its schedules, with the tuned code even for small inputs."""
    return _lookup(request)


@pytest.fixture
def cuda_device(request):
    """Each CUDA device. The test is skipped if there is none."""
    return _lookup(request)
