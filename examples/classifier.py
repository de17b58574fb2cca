"""Reads noisy seven-segment digits with a 784-200-10 spiking network, all trials at once."""

import argparse
import time
from pathlib import Path

import numpy as np
from gk.stdlib import lif
from PIL import Image

STEPS = 15
# Each segment's rectangle as (top, bottom, left, right), and the digits that light it.
SEGMENTS = {
    (3, 6, 8, 20): "02356789",
    (4, 14, 7, 10): "045689",
    (4, 14, 18, 21): "01234789",
    (12, 15, 8, 20): "2345689",
    (13, 24, 7, 10): "0268",
    (13, 24, 18, 21): "013456789",
    (22, 25, 8, 20): "0235689",
}
GLYPHS = np.zeros((10, 28, 28))
for (top, bottom, left, right), lit in SEGMENTS.items():
    GLYPHS[list(map(int, lit)), top:bottom, left:right] = 1


def samples(trials, rng):
    """Digits, and their spikes: a lit pixel fires eight times as often as a dark one."""
    digits = rng.integers(0, 10, trials)
    chance = (5 + 35 * GLYPHS.reshape(10, 1, 784)).astype(np.uint8)[digits]  # in 100
    return digits, rng.integers(0, 100, (trials, STEPS, 784), np.uint8) < chance


def hidden_layer(trials, device):
    """A network whose hidden neurons have fixed random weights. Only the readout is fitted."""
    net = lif.Network(device, batch=trials)
    pixels = net.add_input(784, name="pixels")
    hidden = net.add_population(200, threshold=300, flags=lif.DIFF, name="hidden")
    net.connect(pixels, hidden, weight=np.random.default_rng(1).integers(-30, 32, (784, 200)))
    return net


def fit_readout(device, rng, trials=1000):
    """Least squares from the hidden spike counts to the digits, in whole numbers."""
    net, (digits, spikes) = hidden_layer(trials, device), samples(trials, rng)
    counts = net.run(STEPS, {net["pixels"]: spikes}, record=()).counts[net["hidden"]]
    return np.rint(10_000 * np.linalg.lstsq(counts, np.eye(10)[digits])[0])


def picture(spikes, counts, digits, shown=12):
    """Each trial's input over its ten output counts. The true digit's bar is green."""
    columns = []
    for seen, votes, digit in zip(spikes[:shown], counts, digits, strict=False):
        grey = np.minimum(seen.sum(axis=0) * 36, 255).reshape(28, 28)
        image = np.pad(np.kron(grey, np.ones((3, 3))), 3)[..., None].repeat(3, axis=2)
        tints = np.where(np.arange(10)[:, None] == digit, (60, 220, 90), 160)
        bars = np.arange(STEPS)[::-1, None, None] < votes[:, None]
        columns.append(np.vstack([image, np.kron(bars * tints, np.ones((3, 9, 1)))]))
    return np.hstack(columns).astype(np.uint8)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--device", help="such as cuda or opencl:cpu")
    parser.add_argument("--out", type=Path, default=Path("out/classifier.png"))
    args = parser.parse_args(argv)
    if args.trials < 1:
        parser.error("the trials must be at least 1")

    rng, net = np.random.default_rng(0), hidden_layer(args.trials, args.device)
    classes = net.add_population(10, threshold=1000, flags=lif.DIFF)
    net.connect(net["hidden"], classes, weight=fit_readout(args.device, rng))
    digits, spikes = samples(args.trials, rng)
    net.run(STEPS, record=())  # compiles
    net.reset()
    start = time.perf_counter()
    counts = net.run(STEPS, {net["pixels"]: spikes}, record=()).counts[classes]
    seconds = time.perf_counter() - start

    args.out.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture(spikes, counts, digits)).save(args.out)
    print(f"{args.trials / seconds:,.0f} trials of {STEPS} steps a second on {net.device.name}")
    print(f"{(counts.argmax(axis=1) == digits).mean():.1%} of {args.trials} digits were read right")
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
