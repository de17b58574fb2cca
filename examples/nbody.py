"""Lets two disc galaxies pass each other, and draws four moments of it."""

import argparse
import time
from pathlib import Path

import gk
import numpy as np
from PIL import Image

# Fast math allows fused multiply-adds and the hardware's rsqrt, which are most of the work.
kernels = gk.load(Path(__file__).with_name("nbody.gk"), math="fast")


def galaxy(n, rng, position, velocity):
    """A heavy core, and a light disc of stars on circular orbits."""
    stars = np.zeros(n, kernels.Particle.dtype)
    radius, angle = rng.uniform(0.2, 1, n), rng.uniform(0, 2 * np.pi, n)
    within = 0.95 + 0.05 * (radius - 0.2) / 0.8  # mass
    speed = radius * np.sqrt(within / np.hypot(radius, kernels.softening) ** 3)
    cos, sin = np.cos(angle), np.sin(angle)
    stars["position"] = np.stack([radius * cos, radius * sin, rng.normal(0, 0.01, n)], axis=1)
    stars["velocity"][:, :2] = np.stack([-speed * sin, speed * cos], axis=1)
    stars["mass"] = 0.05 / (n - 1)
    stars[0] = (0, 0, 0.95)
    stars["position"] += position
    stars["velocity"] += velocity
    return stars


def encounter(n):
    rng = np.random.default_rng(0)
    position, velocity = np.array([2.2, 0.0, 0.0]), np.array([-0.33, 0.3, 0.0])
    first = galaxy(n // 2, rng, position, velocity)
    return np.concatenate([first, galaxy(n - n // 2, rng, -position, -velocity)])


def frame(particles, pixels=400, reach=4.0):
    """From above, with one galaxy in orange and the other in blue."""
    rgb = np.zeros((pixels, pixels, 3))
    halves = np.split(np.asarray(particles["position"]), [len(particles) // 2])
    for stars, tint in zip(halves, [(1, 0.6, 0.25), (0.35, 0.6, 1)], strict=True):
        counts = np.histogram2d(-stars[:, 1], stars[:, 0], pixels, [(-reach, reach)] * 2)[0]
        rgb += counts[..., None] * tint
    return (255 * (1 - np.exp(-2 * rgb))).astype(np.uint8)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=150, help="between pictures")
    parser.add_argument("--device", help="such as cuda or opencl:cpu")
    parser.add_argument("--out", type=Path, default=Path("out/nbody.png"))
    args = parser.parse_args(argv)
    if args.particles < 4 or args.steps < 1:
        parser.error("the particles must be at least 4, and the steps at least 1")

    particles = gk.asarray(encounter(args.particles), device=args.device)
    before = float(kernels.energy(particles))
    with gk.record(particles.device) as step:  # compiles
        kernels.step(particles, 0.02)
    frames, seconds = [frame(particles)], 0.0
    for _ in range(3):
        start = time.perf_counter()
        step.replay(times=args.steps)
        particles.device.synchronize()
        seconds += time.perf_counter() - start
        frames.append(frame(particles))
    after = float(kernels.energy(particles))

    args.out.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.hstack(frames)).save(args.out)
    print(f"{3 * args.steps} steps of {args.particles} particles on {particles.device.name}")
    print(f"{3 * args.steps * args.particles**2 / seconds / 1e9:.3g} billion pairs a second")
    print(f"The energy went from {before:.5f} to {after:.5f}")
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
