"""The ways of delivering spikes: choosing one, and launching its kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...runtime.arrays.recording import record
from ...runtime.core.array import Array
from ...runtime.core.backend import Device
from ...runtime.creation import empty, zeros
from ...runtime.device import backend_for
from ._wiring import Wiring

METHODS = ("send", "send_wide", "trial", "gather", "gather_wide")

# Called as `stepper(steps, sector)`: runs that many steps, starting from that sector of the ring.
Stepper = Callable[[int, int], None]

_BUSY = 0.3  # if a larger share of the synapses carries a spike, gathering beats sending
_WORTH_SORTING = 4096  # gathering sorts the synapses by target, which pays off after so many steps
_WIDE_TARGET = 32  # with this many synapses in a row, a group gathers the row and not a thread
_WIDE_SOURCE = 256  # with more synapses than this for each source, sending is spread out
# One group makes this many deliveries in about the time of one replayed launch.
_ONE_GROUP = {"cuda": 2500, "opencl": 20_000}
_MOST_HELD = 2**20  # with more synapses, one group would be too slow in a burst of activity
_MOST_PLACES = 2**17  # the largest ring, in cells, that a group copies at each launch
_ONE_CORE = 2**16  # one core does this many updates and deliveries in the time to wake the others


def _is_serial(device: Device) -> bool:
    """Whether a group is one thread."""
    return backend_for(device).target.schedule == "cpu"


def _room(wiring: Wiring) -> tuple[int, int]:
    """The `room` and `places` of `_run_held`. Rounding up lets similar networks share a kernel."""
    room = max(1 << (wiring.sources - 1).bit_length(), 256)
    return room, room * (wiring.model.longest_delay + 1)


def _is_held(wiring: Wiring) -> bool:
    """Whether a group can keep all the neurons in its registers."""
    room, places = _room(wiring)
    threads = min(backend_for(wiring.device).target.group_limit, 1024)
    fits = room <= 4 * threads and places <= _MOST_PLACES and wiring.synapses <= _MOST_HELD
    return fits and not _is_serial(wiring.device) and wiring.device.backend in _ONE_GROUP


def team_size(wiring: Wiring) -> int:
    """How many threads share a spike: enough that each loads four synapses of a typical source."""
    if _is_serial(wiring.device):
        return 1
    return next((n for n in (16, 32, 64, 128) if wiring.mean_fan_out <= 4 * n), 256)


def choose(wiring: Wiring, trials: int, traffic: float, steps: int) -> str:
    """Picks the method that should be fastest.

    `traffic` is how many synapses carry a spike in one step of one trial. `steps` counts this run
    and all earlier ones.
    """
    units, serial = backend_for(wiring.device).target.units, _is_serial(wiring.device)
    if serial and (2 * trials >= units or wiring.sources + traffic < _ONE_CORE):
        return "trial"
    if traffic > _BUSY * wiring.synapses and trials * steps >= _WORTH_SORTING:
        rows = len(wiring.by_target[0])
        return "gather_wide" if wiring.synapses >= _WIDE_TARGET * rows else "gather"
    if serial:
        return "send"
    if trials >= 4 * units or (_is_held(wiring) and traffic < _ONE_GROUP[wiring.device.backend]):
        return "trial"
    # "send_wide" takes a second launch. On OpenCL that pays only if "send" cannot fill the GPU.
    spread = wiring.device.backend == "cuda" or trials * wiring.sources < 256 * units
    return "send_wide" if spread and wiring.mean_fan_out > _WIDE_SOURCE else "send"


def stepper(method: str, kernels: Any, wiring: Wiring, arrays: Sequence[Array]) -> Stepper:
    """`arrays` are the arguments that all the kernels end with, from `inputs` on."""
    device, inputs = wiring.device, arrays[0]
    trials, units = len(inputs), backend_for(device).target.units
    if method == "trial":
        run = kernels._run_trials
        rest: tuple[Any, ...] = (*wiring.by_source, *arrays)
        if _is_held(wiring):
            run, rest = kernels._run_held, (*_room(wiring), *rest)
        return lambda steps, sector: run(kernels._Clock(0, sector), steps, *rest)

    extra: tuple[Any, ...]
    lengths = zeros(2, np.int32, device=device)
    if method == "send" or not wiring.synapses:
        kernel, shape = kernels._run_send, [trials, -(-wiring.sources // kernels._TILE)]
        extra = wiring.by_source
    elif method == "send_wide":
        kernel, shape = kernels._run_send_wide, [2]
        listed = empty(trials * wiring.sources, kernels._Spike.dtype, device=device)
        threads = units * (8 if _is_serial(device) else 4 * kernels._TILE)
        extra = (min(threads // kernels._TEAM, len(listed)), lengths, listed, *wiring.by_source)
    else:
        kernel, shape = kernels._run_gather, [2]
        fired = empty((trials, wiring.sources), inputs.dtype, device=device)
        extra = (method == "gather_wide", fired, *wiring.by_target)
    clocks = empty(tuple(shape), kernels._Clock.dtype, device=device)
    with record(device) as one_step:
        kernel(clocks, *extra, *arrays)

    def replay(steps: int, sector: int) -> None:
        clocks[...] = np.array((0, sector), clocks.dtype)
        if method == "send_wide":
            lengths[...] = 0
        one_step.replay(steps)

    return replay
