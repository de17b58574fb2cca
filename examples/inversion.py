"""Recovers a field of wave speeds from recorded traces, by gradients through every time step."""

import argparse
from pathlib import Path

import gk
import numpy as np
from PIL import Image

SIDE, RECEIVERS, SHOTS, BACKGROUND = 64, 48, 8, 0.5


def hidden_speeds():
    """A fast disc and a slow bar."""
    y, x = (np.indices((SIDE, SIDE)) + 0.5) / SIDE
    disc = np.hypot(x - 0.4, y - 0.42) < 0.1
    bar = (abs(x - 0.62) < 0.045) & (abs(y - 0.55) < 0.14)
    return np.float32(BACKGROUND + 0.04 * disc - 0.04 * bar)


def colour(speed):
    """Blue for slow, through white, to red for fast."""
    change = np.clip((speed[..., None] - BACKGROUND) / 0.05, -1, 1)
    return np.uint8(255 * (1 - abs(change) * np.where(change > 0, [0.2, 1, 1], [1, 0.7, 0.2])))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="of time")
    parser.add_argument("--rounds", type=int, default=60, help="of gradient descent")
    parser.add_argument("--device", help="such as cuda or opencl:cpu")
    parser.add_argument("--out", type=Path, default=Path("out/inversion.png"))
    args = parser.parse_args(argv)
    if args.steps < SHOTS or args.rounds < 1:
        parser.error(f"the steps must be at least {SHOTS}, and the rounds at least 1")

    waves = gk.load(Path(__file__).with_name("inversion.gk"), device=args.device)
    angles = np.arange(RECEIVERS) * 2 * np.pi / RECEIVERS
    ring = np.int64(SIDE / 2 + 22 * np.stack([np.sin(angles), np.cos(angles)], axis=1))
    inside = np.hypot(*(np.indices((SIDE, SIDE)) + 0.5 - SIDE / 2)) < 19
    truth = hidden_speeds()
    heard = waves.listen(truth, ring, SHOTS, args.steps)

    misfit_and_gradient = gk.value_and_grad(waves.misfit, "speed")
    speed, momentum, misfits = np.full_like(truth, BACKGROUND), 0, []
    for _ in range(args.rounds):
        misfit, gradient = misfit_and_gradient(speed, ring, SHOTS, heard)
        gradient *= inside
        if not misfits:  # the first gradient sets the length of a step
            rate = 0.01 / max(abs(gradient).max(), 1e-30)
        misfits.append(misfit)
        momentum = 0.8 * momentum + gradient
        speed -= rate * momentum

    args.out.parent.mkdir(parents=True, exist_ok=True)
    picture = colour(np.hstack([truth, speed]))
    picture[ring[:, 0], ring[:, 1]] = picture[ring[:, 0], ring[:, 1] + SIDE] = 0
    Image.fromarray(picture.repeat(6, axis=0).repeat(6, axis=1)).save(args.out)
    error = np.linalg.norm(speed - truth) / np.linalg.norm(truth - BACKGROUND)
    print(f"The misfit fell from {misfits[0]:.3g} to {misfits[-1]:.3g}")
    print(f"The field's error is {error:.0%} of what it was. Wrote {args.out}")
    return error


if __name__ == "__main__":
    main()
