"""Where most tests of the renderer run, since its host side is the same on every device."""

import harness

_NAMES = [name for name in harness.selected(harness.devices()) if name != "reference"]

# The GPUs, or else the last CPU driver under both schedules. Intel's is last, and compiles fastest.
QUICK = [name for name in _NAMES if name.endswith("-gpu")] or _NAMES[-2:] or ["reference"]
SPEC = str(harness.devices()[QUICK[0]])
