"""A plain NumPy model of the spiking networks, and the devices that test them at length."""

import harness
import numpy as np
import pytest

METHODS = ("send", "send_wide", "trial", "gather", "gather_wide")
EVERYTHING = ("spikes", "potential", "pre_impact")
DEFAULTS = {
    "potential": 0,
    "threshold": 1,
    "negative_threshold": 30000,
    "leak": 0,
    "reset": 0,
    "flags": 14,
    "activity": 0,
    "decay": 0,
    "refractory": 0,
}


# Each mix of features is a kernel of its own, which is too many to compile on a second CPU driver.
_DEVICES = harness.devices()
_QUICK = harness.unthinned_devices()
on_quick = pytest.mark.parametrize("quick_device", [_DEVICES[n] for n in _QUICK], ids=_QUICK)
on_one = pytest.mark.parametrize("one_device", [_DEVICES[n] for n in _QUICK[-1:]], ids=_QUICK[-1:])


def simulate(n, fields, synapses, counts):
    """One trial. A `pre` of `n` or more is an input; `counts` is [steps, inputs].

    Gives the spikes, potentials and pre-impact potentials. Potentials are not cut to 32 bits.
    """
    f = {k: np.broadcast_to(fields.get(k, v), n).astype(np.int64) for k, v in DEFAULTS.items()}
    diff, resets, reverse, saturate, forget = (f["flags"] & (1 << k) != 0 for k in range(5))
    pre, post, weight, delay = (np.asarray(column, np.int64) for column in synapses)
    steps = len(counts)
    fired = np.hstack([np.zeros((steps, n), np.int64), counts]).astype(np.int64)
    before, after = np.zeros((2, steps, n), np.int64)
    v, activity, last = f["potential"], f["activity"], np.full(n, -(2**40))
    for t in range(steps):
        before[t] = v = np.where(forget, f["reset"], v)
        v = v - (v * f["decay"]) // 65536
        due = delay <= t
        np.add.at(v, post[due], weight[due] * fired[t - delay[due], pre[due]])
        v = np.where(reverse & (v < 0), v - f["leak"], v + f["leak"])
        activity = activity - np.sign(activity)
        activity[activity == 0] = 2**63 - 1
        crossed = v >= f["threshold"]
        fired[t, :n] = spiked = crossed & (activity > 0) & (t - last > f["refractory"])
        last[spiked] = t
        v = np.where(crossed & diff, v - f["threshold"], v)
        v = np.where(crossed & resets, f["reset"], v)
        low = (v <= -f["negative_threshold"]) & ~(crossed & resets)
        after[t] = v = np.select(
            [low & saturate, low & resets, low & diff],
            [-f["negative_threshold"], -f["reset"], v + f["negative_threshold"]],
            v,
        )
    return {"spikes": fired[:, :n] != 0, "potential": after, "pre_impact": before}
