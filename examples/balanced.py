"""Runs a network whose excitation and inhibition balance, and draws its spikes."""

import argparse
import time
from pathlib import Path

import numpy as np
from gk.stdlib import lif
from PIL import Image


def network(n, device):
    """Four fifths of the neurons excite. A step stands for a millisecond."""
    rng, net = np.random.default_rng(0), lif.Network(device)
    for name, size in (("excitatory", n - n // 5), ("inhibitory", n // 5)):
        net.add_population(
            size,
            name=name,
            potential=rng.integers(0, 20_000, size),
            threshold=20_000,
            leak=rng.integers(1_100, 1_300, size),  # a steady drive, enough to fire
            decay=3_200,  # a time constant of 20 steps
            refractory=2,
            flags=lif.RESET | lif.SATURATE,
        )
    for source, weight, fan_in in zip(net.populations, (600, -3_000), (80, 20), strict=True):
        for target in net.populations:
            post = np.repeat(np.arange(target.size), fan_in)
            pre, delay = rng.integers(0, source.size, post.size), rng.integers(1, 6, post.size)
            net.connect(source, target, pre=pre, post=post, weight=weight, delay=delay)
    return net


def raster(net, result, steps, shown=500):
    """Draws the spikes of some neurons of each kind over time, above a plot of the total rate."""
    strips, total = [], np.zeros(steps)
    neurons = sum(group.size for group in net.populations)
    for group, tint in zip(net.populations, [(200, 50, 30), (30, 80, 200)], strict=True):
        step, neuron = result.events[group]
        strip = np.full((min(shown * group.size // neurons, group.size), steps, 3), 255, np.uint8)
        seen = neuron < len(strip)
        strip[neuron[seen], step[seen]] = tint
        strips.append(strip)
        total += np.bincount(step, minlength=steps)
    bars = np.linspace(1.1, 0, 100)[:, None] * total.max() < total
    return np.vstack([*strips, np.where(bars[..., None], [60] * 3, 235).astype(np.uint8)])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--neurons", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--device", help="such as cuda or opencl:cpu")
    parser.add_argument("--out", type=Path, default=Path("out/balanced.png"))
    args = parser.parse_args(argv)
    if args.neurons < 5 or args.steps < 1:
        parser.error("the neurons must be at least 5, and the steps at least 1")

    net = network(args.neurons, args.device)
    net.run(args.steps, record=("events",))  # compiles, and lets the activity settle
    start = time.perf_counter()
    result = net.run(args.steps, record=("events",))
    seconds = time.perf_counter() - start

    args.out.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(raster(net, result, args.steps)).save(args.out)
    print(f"{args.steps} steps of {args.neurons} neurons on {net.device.name}: {seconds:.3f} s")
    for group in net.populations:
        rate = result.counts[group].mean() / args.steps * 1000
        print(f"The {group.name} neurons fire at {rate:.1f} Hz")
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
