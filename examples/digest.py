"""Prints digests of results under math="reproducible". Every device should give the same."""

import argparse
import hashlib
import sys
from pathlib import Path

import gk
import numpy as np
from gk.stdlib import psf

COUNT = 10**6
EDGES = np.float32([0, -0.0, 1, -1, 0.5, 2, -3, np.inf, -np.inf, np.nan])
OF_ONE = "exp exp2 expm1 log log1p log2 log10 sin cos tan asin acos atan"
OF_ONE += " sinh cosh tanh asinh acosh atanh erf erfc"
FUNCTIONS = dict.fromkeys(OF_ONE.split(), "x") | dict.fromkeys(["pow", "atan2", "hypot"], "x, y")

kernels = gk.load(Path(__file__).with_name("digest.gk"), math="reproducible")
nbody = gk.load(Path(__file__).with_name("nbody.gk"), math="reproducible")
elementwise = gk.compile(
    "".join(
        f"kernel of_{name}[T](x: T[n], y: T[n]) -> T[n]:\n    return {name}({args})\n"
        for name, args in FUNCTIONS.items()
    ),
    math="reproducible",
)


def digest(arrays):
    """All NaNs count as one, because their bits are not promised."""
    hasher = hashlib.sha256()
    for array in map(np.asarray, arrays):
        plain = np.where(np.isnan(array), array.dtype.type(np.nan), array)
        hasher.update(np.ascontiguousarray(plain, array.dtype.newbyteorder("<")))
    return hasher.hexdigest()[:16]


def fractions(device, stream, *shape):
    out = gk.empty(int(np.prod(shape)), np.float32, device=device)
    kernels.fractions(stream, out)
    return np.asarray(out).reshape(shape)


def scatters(device):
    for dtype in (np.float16, np.float32, np.float64):
        few, many = (gk.zeros(size, dtype, device=device) for size in (61, 100_003))
        kernels.scatter(few, many, COUNT)
        yield from (few, many)


def particles(device):
    """A cloud that collapses. It is chaotic, so one wrong bit would spread to all."""
    start = np.zeros(300, nbody.Particle.dtype)
    start["position"] = 2 * fractions(device, 5, 300, 3) - 1
    start["velocity"] = fractions(device, 6, 300, 3) / 2 - 0.25
    start["mass"] = 1 / 256
    cloud = gk.asarray(start, device=device)
    for _ in range(1000):
        nbody.step(cloud, 0.01)
    return cloud["position"], cloud["velocity"]


def images(device):
    """The table is random, because `psf.moffat` and the like use the host's `exp`."""
    table = psf.Table(fractions(device, 7, 5, 5, 17, 17))
    x, y, flux, radius = fractions(device, 8, 4, 20_000)
    color = fractions(device, 9, 20_000, 3)
    for precision in ("single", "double"):
        renderer = psf.Renderer(200, 150, table, 3, "tiled", precision, device=device)
        renderer.add(220 * x * x - 10, 170 * y - 10, flux, color, 8 * radius)
        yield renderer.image()


def gradients(device):
    start, keys = fractions(device, 10, 2, 200, 300)
    args = gk.asarray(start, device=device), fractions(device, 11, 300), keys, 20
    value, slopes = gk.value_and_grad(kernels.relax, ("start", "weight"))(*args)
    return value, *slopes, gk.jvp(kernels.relax, *args, tangents={"start": keys})[1]


def digests(device):
    """The digest of each part, and last that of them all."""
    inputs = [
        [gk.empty(COUNT, dtype, device=device) for _ in "xy"] for dtype in (np.float32, np.float64)
    ]
    for pair in inputs:
        kernels.numbers(*pair, EDGES)
    found = {"inputs": digest(array for pair in inputs for array in pair)}
    for name in FUNCTIONS:
        found[name] = digest(getattr(elementwise, f"of_{name}")(*pair) for pair in inputs)
    found["others"] = digest(kernels.others(*pair) for pair in inputs)
    found["scatter"] = digest(scatters(device))
    found["nbody"] = digest(particles(device))
    found["psf"] = digest(images(device))
    found["gradient"] = digest(gradients(device))
    return found | {"all": hashlib.sha256("".join(found.values()).encode()).hexdigest()[:16]}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", action="append", help="may be repeated; default: all but the interpreter"
    )
    args = parser.parse_args(argv)
    try:
        devices = [gk.device(spec) for spec in args.device or ()]
    except (gk.Error, ValueError) as error:
        parser.error(str(error))
    devices = devices or [d for d in gk.devices() if d.backend != "reference"] or [gk.device()]
    columns = []
    for device in devices:
        print(f"# {device.backend}: {device.name}", flush=True)
        columns.append(digests(device))
    for part in columns[0]:
        found = [column[part] for column in columns]
        print(f"{part:8}", *(found[:1] if len(set(found)) == 1 else [*found, "DIFFERENT"]))
    return int(any(column != columns[0] for column in columns))


if __name__ == "__main__":
    sys.exit(main())
