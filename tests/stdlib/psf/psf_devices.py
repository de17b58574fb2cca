"""Where most tests of the renderer run, since its host side is the same on every device."""

import harness

_NAMES = harness.unthinned_devices()

# The GPUs, or else the default CPU driver under both schedules.
QUICK = [name for name in _NAMES if name.endswith("-gpu")] or _NAMES or ["reference"]
SPEC = str(harness.devices()[QUICK[0]])
