"""Renders a spiral galaxy from partitions of events on worker processes, and sums their images."""

import argparse
from pathlib import Path

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client
from dask_cluster import local_cluster
from gk.stdlib import psf
from PIL import Image
from stars import colours, tone_map


def galaxy(seed, count, size):
    """One partition of events. A real job would read a file here."""
    rng = np.random.default_rng(seed)
    r = rng.gamma(1.5, 0.08, count)
    angle = np.pi * rng.integers(2, size=count) + 14 * r + rng.normal(0, 0.45, count)
    return {
        "x": size * (0.5 + r * np.cos(angle)),
        "y": size * (0.5 + 0.7 * r * np.sin(angle)),
        "flux": rng.pareto(1.5, count) + 1,
        "color": colours(1.2 - 5 * r),
    }


def render(events, table, size):
    """Runs on a worker, on that worker's default device."""
    renderer = psf.Renderer(size, size, table, method="tiled")
    renderer.add(**events)
    return np.asarray(renderer.image())


def total_image(partitions, table, size):
    """Sums the partitions' images. Every addition has a fixed order, so the bits are repeatable."""
    table = dask.delayed(table)  # sent once to each worker
    images = [dask.delayed(render)(events, table, size) for events in partitions]
    return da.stack([da.from_delayed(im, (size, size, 3), np.float64) for im in images]).sum(axis=0)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000, help="in each partition")
    parser.add_argument("--partitions", type=int, default=8)
    parser.add_argument("--size", type=int, default=768, help="pixels along a side")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", help="of every worker, such as cuda or opencl:cpu")
    parser.add_argument("--out", type=Path, default=Path("out/dask_psf.png"))
    args = parser.parse_args(argv)
    if min(args.events, args.partitions, args.size, args.workers) < 1:
        parser.error("the events, partitions, size and workers must each be at least 1")

    table = psf.gaussian(fwhm=2, radius=4, phases=16)
    parts = [dask.delayed(galaxy)(seed, args.events, args.size) for seed in range(args.partitions)]
    with local_cluster(args.workers, args.device) as cluster, Client(cluster):
        linear = total_image(parts, table, args.size).compute()

    args.out.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(tone_map(linear, 0.05 / linear.mean())).save(args.out)
    print(f"{args.partitions} partitions of {args.events:,} events on {args.workers} workers")
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
