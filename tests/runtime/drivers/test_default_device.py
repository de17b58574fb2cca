"""The device that users get without asking is the one that the tests try hardest."""

import gk
import harness
import pytest


def test_the_default_device_is_not_thinned():
    assert not harness.is_thinned(gk.device())
    assert gk.device().is_gpu or harness.default_cpu() in (gk.device(), None)


def test_of_the_cpu_drivers_intels_is_the_default():
    cpus = [device for device in harness.real_devices().values() if not device.is_gpu]
    intels = [device for device in cpus if "Intel" in device._backend.handle.platform.vendor]
    if not intels:
        pytest.skip("the `cpu` extra is not installed")
    assert gk.device("opencl:cpu") is harness.default_cpu() is intels[0]
