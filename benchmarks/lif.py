"""Spiking networks: `python lif.py cuda` beside a scan of every synapse, or `cpu` beside Numba.

Every result is checked before it is timed, and each time is that of a whole `Network.run`.
"""

from __future__ import annotations

import argparse
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import gk
import numpy as np
import workloads
from gk.stdlib import lif
from timing import Timed, cells, heading, medians, verdict
from workloads import Arrays

FIELDS = ("threshold", "negative_threshold", "leak", "reset", "flags")
CHECKED = 200  # steps, in which the average neuron fires once
GRAPH = 16  # steps in the scan's graph, and in its history of spikes

SCAN = """
extern "C" __global__ void scan(
    int n, int now, const int* fields, const int* starts, const int4* synapses,
    unsigned char* history, int* potential, long long* activity, int* counts)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    int threshold = fields[i], bottom = -fields[n + i], leak = fields[2 * n + i];
    int reset = fields[3 * n + i], flags = fields[4 * n + i];
    long long v = flags & 16 ? reset : potential[i];
    for (int k = starts[i]; k < starts[i + 1]; k++) {
        const int4 s = synapses[k];  // source, weight, delay
        v += s.y * history[((now - s.z) & 15) * n + s.x];
    }
    v += (flags & 4) && v < 0 ? -leak : leak;
    long long a = activity[i];
    a -= (a > 0) - (a < 0);
    activity[i] = a = a ? a : 0x7fffffffffffffffLL;
    bool crossed = v >= threshold, spiked = crossed && a > 0;
    if (crossed && (flags & 1)) v -= threshold;
    if (crossed && (flags & 2)) v = reset;
    else if (v <= bottom) v = flags & 8 ? bottom : flags & 2 ? -reset : flags & 1 ? v - bottom : v;
    potential[i] = (int)v;
    history[now * n + i] = spiked;
    counts[i] += spiked;
}
"""


@contextmanager
def reported(*row: str) -> Iterator[None]:
    """A row that fails does not stop the others."""
    try:
        yield
    except Exception as error:
        cells(*row, f"FAILED: {error!r}")
        traceback.print_exc()


def scan_arrays(w: Arrays, xp: Any) -> list[Any]:
    """The scan's arguments from `fields` on, with the synapses in rows by target."""
    n, post = len(w["potential"]), xp.asarray(w["post"])
    order = xp.argsort(post)
    starts = xp.searchsorted(post[order], xp.arange(n + 1, dtype=np.int32)).astype(np.int32)
    return [
        xp.asarray(np.stack([w[name].astype(np.int32) for name in FIELDS])),
        starts,
        xp.stack([xp.asarray(w[name])[order] for name in ("pre", "weight", "delay", "post")], 1),
        xp.zeros((GRAPH, n), np.uint8),
        xp.array(w["potential"]),
        xp.zeros(n, np.int64),
        xp.zeros(n, np.int32),
    ]


def scan(w: Arrays) -> tuple[tuple[Any, Any], float]:
    """The counts and potentials after the checked steps, and the microseconds of a step."""
    import cupy

    n, kernel, arrays = len(w["potential"]), cupy.RawKernel(SCAN, "scan"), scan_arrays(w, cupy)

    def step(t: int) -> None:
        kernel((-(-n // 256),), (256,), (np.int32(n), np.int32(t % GRAPH), *arrays))

    for t in range(CHECKED):
        step(t)
    expected = arrays[-1].get(), arrays[-3].get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        for t in range(CHECKED, CHECKED + GRAPH):
            step(t)
        graph = stream.end_capture()
        (taken,) = medians(Timed(graph.launch, stream.synchronize), calls=4, rounds=3)
    return expected, taken / GRAPH


def build(w: Arrays, device: gk.Device) -> lif.Network:
    net = lif.Network(device)
    neurons = net.add_population(len(w["potential"]), **{k: w[k] for k in ("potential", *FIELDS)})
    net.connect(neurons, neurons, **{k: w[k] for k in ("pre", "post", "weight", "delay")})
    net.run(1, record=())
    return net


def check(net: lif.Network, expected: tuple[Any, Any]) -> None:
    (neurons,) = net.populations
    net.reset()
    counts = net.run(CHECKED, record=()).counts[neurons]
    assert expected[0].any()
    assert np.array_equal(counts, expected[0])
    # Recording the potentials would check another kernel than the one that is timed.
    assert np.array_equal(net._state().potential[0], expected[1])


def per_step(net: lif.Network, steps: int) -> float:
    return medians(Timed(lambda: net.run(steps, record=())), calls=1, rounds=3)[0] / steps


class Contest:
    """One network: the scan's results and time, and gk's on each device."""

    def __init__(self, name: str, share: float) -> None:
        self.name, self.share, self.w = name, share, getattr(workloads, name)()
        self.expected, self.peer = None, np.nan
        self.nets: dict[gk.Device, lif.Network] = {}
        with reported(name, "CuPy", "scan"):
            self.expected, self.peer = scan(self.w)
            cells(name, "CuPy", "scan", self.peer, "")

    def row(self, device: gk.Device, method: str, steps: int) -> None:
        with reported(self.name, str(device), method):
            if device not in self.nets:
                start, used = time.perf_counter(), device.memory_info().used
                self.nets[device] = build(self.w, device)
                size = (device.memory_info().used - used) / len(self.w["pre"])
                note = f"built in {time.perf_counter() - start:.1f} s; {size:.1f} bytes a synapse"
                cells(self.name, device, note, "", "")
            net = self.nets[device]
            net.delivery = method
            if self.expected is not None:
                check(net, self.expected)
            taken, label, judged = per_step(net, steps), method, ""
            if method == "auto":
                label = f"auto ({net.run(1, record=()).delivery})"
                if device.backend == "cuda":
                    judged = verdict(taken / self.peer / self.share, 1)
            label += ", unchecked" if self.expected is None else ""
            cells(self.name, device, label, f"{taken:.2f}", judged)


def classifier(device: gk.Device, trials: int, methods: tuple[str, ...]) -> None:
    """15 steps of a 784-200-10 network, from NumPy spikes to NumPy counts."""
    rng = np.random.default_rng(0)
    first, second = rng.integers(-60, 68, (784, 200)), rng.integers(-60, 68, (200, 10))
    spikes = rng.integers(0, 10, (trials, 15, 784), np.uint8) == 0
    net = lif.Network(device, batch=trials)
    pixels = net.add_input(784)
    hidden, classes = (net.add_population(n, threshold=1000) for n in (200, 10))
    net.connect(pixels, hidden, weight=first)
    net.connect(hidden, classes, weight=second)

    def layer(fired: Any, weight: Any) -> Any:
        v, out = 0, np.zeros((len(fired), 15, weight.shape[1]), bool)
        for t in range(1, 15):
            v = np.maximum(v + fired[:, t - 1] @ weight, -30000)
            out[:, t] = v >= 1000
            v[out[:, t]] = 0
        return out

    def run() -> lif.Result:
        net.reset()
        return net.run(15, {pixels: spikes}, record=())

    some = slice(None, None, max(trials // 50, 1))
    expected = layer(layer(spikes[some], first), second).sum(axis=1)
    for method in methods:
        with reported(str(device), method):
            net.delivery = method
            result = run()
            assert expected.any() and np.array_equal(result.counts[classes][some], expected)
            (taken,) = medians(Timed(run), calls=1, rounds=3)
            label = f"auto ({result.delivery})" if method == "auto" else method
            cells(device, label, f"{trials / taken * 1e6:,.0f}")


def batches(devices: list[gk.Device], trials: int, methods: tuple[str, ...]) -> None:
    print(f"\n{trials:,} trials of 15 steps on a 784-200-10 network\n")
    heading("Device", "Delivery", "Trials per second")
    for device in devices:
        with reported(str(device)):
            classifier(device, trials, methods if device is devices[0] else methods[:1])


def on_gpu(devices: list[gk.Device], trials: int) -> None:
    columns = ("Network", "Device", "Delivery", "Microseconds per step", "Time / target")
    sending, gathering = ("auto", "send", "send_wide"), ("gather", "gather_wide")
    print(f"{devices[0].name}\n")
    heading(*columns)
    small = Contest("lif_small", 1 / 10)
    for device, method in product(devices, (*sending, "trial", *gathering)):
        small.row(device, method, 8000 if method in sending else 1000)
    large = Contest("lif_large", 1 / 60)
    for device, method in product(devices, sending):
        large.row(device, method, 4000)
    batches(devices, trials, (*sending, "gather_wide"))
    # Last, and on one device, since sorting so many synapses by target takes seconds.
    print()
    heading(*columns)
    for method in gathering:
        large.row(devices[0], method, 40)


def numba_run(w: Arrays, parallel: bool) -> Callable[[int], tuple[Any, Any]]:
    """Steps all the neurons, then adds each spike's synapses into a ring of delays."""
    import numba

    @numba.njit(parallel=parallel)
    def run(start, steps, fields, starts, cell, weight, ring, potential):
        n, counts = potential.size, np.zeros(potential.size, np.int64)
        fired = np.zeros(n, np.bool_)
        for t in range(start, start + steps):
            base = t * n % ring.size
            arriving = ring[base : base + n]
            for i in numba.prange(n):
                threshold, bottom, leak = fields[0, i], -fields[1, i], fields[2, i]
                reset, flags = fields[3, i], fields[4, i]
                v = np.int64(reset if flags & 16 else potential[i]) + arriving[i]
                arriving[i] = 0
                v += -leak if (flags & 4 != 0) & (v < 0) else leak
                crossed = v >= threshold
                v -= threshold if crossed & (flags & 1 != 0) else 0
                lifted = -reset if flags & 2 else v - bottom if flags & 1 else v
                v = (bottom if flags & 8 else lifted) if v <= bottom else v
                potential[i] = reset if crossed & (flags & 2 != 0) else v
                fired[i] = crossed
            for i in range(n):
                if fired[i]:
                    counts[i] += 1
                    for k in range(starts[i], starts[i + 1]):
                        at = base + cell[k]
                        ring[at - ring.size if at >= ring.size else at] += weight[k]
        return counts

    n, potential, taken = len(w["potential"]), w["potential"].copy(), [0]
    fields = np.stack([w[name].astype(np.int32) for name in FIELDS])
    starts, cell = np.searchsorted(w["pre"], np.arange(n + 1)), w["delay"] * n + w["post"]
    ring = np.zeros((w["delay"].max() + 1) * n, np.int32)

    def advance(steps: int) -> tuple[Any, Any]:
        counts = run(taken[0], steps, fields, starts, cell, w["weight"], ring, potential)
        taken[0] += steps
        return counts, potential.copy()

    return advance


def on_cpu(devices: list[gk.Device], trials: int) -> None:
    w, steps = workloads.lif_small(), 4000
    peers = [numba_run(w, parallel) for parallel in (True, False)]
    expected = [peer(CHECKED) for peer in peers]
    print("lif_small; microseconds per step\n")
    heading("Device", "Numba, parallel", "Numba, one core", "gk", "gk / parallel Numba")
    for device in devices:
        with reported(device.name):
            net = build(w, device)
            for result in expected:
                check(net, result)
            works = [*peers, lambda steps, net=net: net.run(steps, record=())]
            timed = (Timed(lambda work=work: work(steps)) for work in works)
            times = [taken / steps for taken in medians(*timed, calls=1, rounds=7, rest=0.1)]
            cells(device.name, *times, verdict(times[2] / times[0], 1.15))
    batches(devices, trials, ("auto",))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=("cuda", "cpu"))
    parser.add_argument("--trials", type=int, default=10_000)
    args = parser.parse_args()
    opencl = [d for d in gk.devices() if d.backend == "opencl"]
    if args.mode == "cuda":
        on_gpu([gk.device("cuda"), *[d for d in opencl if d.is_gpu][:1]], args.trials)
    else:
        on_cpu([d for d in opencl if not d.is_gpu], args.trials)


if __name__ == "__main__":
    main()
