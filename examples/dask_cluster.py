"""Diffuses heat over a plate that is split among worker processes, and counts its temperatures."""

import argparse
from pathlib import Path

import dask
import dask.array as da
import gk
import numpy as np
from dask.distributed import Client, LocalCluster
from heat import colour, hot_shapes
from PIL import Image

# With no device named, each worker compiles for its own default device.
kernels = gk.load(Path(__file__).with_name("dask_cluster.gk"))
PARAMS = kernels.Params(alpha=1.0, dt=0.2, dx=1.0)


def diffuse(plate, steps, depth=16):
    """Blocks trade `depth` rings of cells with their neighbours, then take as many steps alone."""
    for done in range(0, steps, depth):
        count = min(depth, steps - done)
        plate = plate.map_overlap(
            kernels.diffuse,
            depth=count,
            boundary="none",
            meta=np.empty((0, 0), plate.dtype),  # or Dask calls the kernel here to find out
            p=PARAMS,
            steps=count,
        )
    return plate


def histogram(plate, bins):
    count = dask.delayed(kernels.histogram, pure=True)
    parts = [
        da.from_delayed(count(block, bins), (bins,), np.int64) for block in plate.to_delayed().flat
    ]
    return da.stack(parts).sum(axis=0)


def local_cluster(workers, device=None):
    """Processes on this machine, which nothing outside it can reach."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its HTTP server runs regardless
        env={"GK_DEVICE": device} if device else {},
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512, help="cells along a side")
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--device", help="of every worker, such as cuda or opencl:cpu")
    parser.add_argument("--out", type=Path, default=Path("out/dask_cluster.png"))
    args = parser.parse_args(argv)
    if args.size < 64 or args.steps < 1 or args.workers < 1:
        parser.error("the size must be at least 64, and the steps and workers at least 1")

    start = hot_shapes(args.size)
    with local_cluster(args.workers, args.device) as cluster, Client(cluster):
        plate = diffuse(da.from_array(start, chunks=-(-args.size // 3)), args.steps)
        end, counts = dask.compute(plate, histogram(plate, 10))

    args.out.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(colour(np.hstack([start, end]))).save(args.out)
    print(f"{args.steps} steps of {plate.npartitions} blocks on {args.workers} workers")
    print("Cells in each tenth of the range of temperatures:", *counts)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
