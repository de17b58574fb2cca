"""Lets hot shapes cool on a plate, on the best device there is, and draws before and after."""

import argparse
import time
from pathlib import Path

import gk
import numpy as np
from PIL import Image


def hot_shapes(n):
    """A ring, a bar and a row of spots at temperature 1, on a plate at 0."""
    y, x = (np.indices((n, n)) + 0.5) / n
    ring = abs(np.hypot(x - 0.35, y - 0.38) - 0.19) < 0.045
    bar = (abs(x - 0.78) < 0.06) & (abs(y - 0.38) < 0.24)
    spots = np.hypot(x % 0.2 - 0.1, y - 0.8) < 0.015 + 0.05 * np.floor(x / 0.2) / 4
    return (ring | bar | spots).astype(np.float32)


def colour(field):
    """Black through red and yellow to white."""
    return (255 * np.clip(3 * field[..., None] - np.arange(3), 0, 1)).astype(np.uint8)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512, help="cells along a side")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--device", help="such as cuda or opencl:cpu")
    parser.add_argument("--out", type=Path, default=Path("out/heat.png"))
    args = parser.parse_args()
    if args.size < 3 or args.steps < 2:
        parser.error("the size must be at least 3, and the steps at least 2")

    heat = gk.load(Path(__file__).with_name("heat.gk"))
    p = heat.Params(alpha=1.0, dt=0.2, dx=1.0)
    plate = hot_shapes(args.size)
    u = gk.asarray(plate, device=args.device)
    v = gk.asarray(u, copy=True)

    float(heat.step(u, v, p))  # the first call compiles
    start = time.perf_counter()
    for _ in range(args.steps - 1):
        u, v = v, u
        change = heat.step(u, v, p)  # returns at once
    change = float(change)  # waits
    each = (time.perf_counter() - start) / (args.steps - 1)

    args.out.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(colour(np.hstack([plate, np.asarray(v)]))).save(args.out)
    print(f"{args.steps} steps of {args.size} x {args.size} on {u.device.name}")
    print(f"{each * 1e6:.0f} us a step; the largest change in the last was {change:.3g}")
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
