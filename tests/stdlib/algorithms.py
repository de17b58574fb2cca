"""Inputs, devices and an operator that the tests of scans, sorts and reductions share."""

import gk
import harness
import numpy as np

KEYS = [np.bool_, *(t for name, t in harness.DTYPES.items() if name[0] != "c")]

# The devices for tests that try every dtype. A CPU driver would take minutes to compile them all.
SWEPT = [
    harness.devices()[name]
    for name in harness.selected(harness.devices())
    if name == "reference" or name.endswith("-gpu")
]


def random(shape, dtype, seed=0):
    """Any bits of the type: for floats, also subnormals, infinities and NaNs of both signs."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    x = rng.integers(0, 256, (*np.atleast_1d(shape), dtype.itemsize), np.uint8).view(dtype)[..., 0]
    if dtype.kind == "f":
        special = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1, -1], dtype)
    else:
        special = np.array([0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    return np.where(rng.random(shape) < 0.2, rng.choice(special, shape), x)


def small(shape, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def up(x, device):
    return gk.asarray(x, device=device)


# Maps `t -> a * t + b` on wrapping integers. Composing them is exact, and does not commute.
AFFINE = gk.compile("""
from std.scan import scan_from
from std.segments import segmented_reduce

struct Map:
    a: u32
    b: u32

@reduction(identity=Map(1, 0))
def then(f: Map, g: Map) -> Map:
    return Map(g.a * f.a, g.a * f.b + g.b)

kernel composed(x: Map[...], axis: const) -> Map[...]:
    return reduce(then, x, axis)

kernel running(x: Map[...], axis: const, exclusive: const) -> Map[...]:
    return scan(then, x, axis, exclusive)

kernel running_in_groups(x: Map[n, k], out: mut Map[n, k]):
    for r in parallel(n):
        for j in parallel(k):
            out[r, j] = x[r, j]
        out[r] = scan(then, out[r])

kernel running_in_threads(x: Map[n, k], out: mut Map[n, k]):
    for r in parallel(n):
        out[r] = scan(then, x[r], exclusive=True)
""")


def maps(shape):
    x = np.empty(shape, AFFINE.Map.dtype)
    x["a"], x["b"] = random(shape, np.uint32, 1) | 1, random(shape, np.uint32, 2)
    return x


def composed_so_far(x, axis=0, exclusive=False, initial=(1, 0)):
    lines = np.moveaxis(x, axis, 0)
    out = np.concatenate([np.full((1, *lines.shape[1:]), np.array(initial, x.dtype)), lines])
    a, b, gap = out["a"], out["b"], 1
    while gap < len(out):
        a[gap:], b[gap:] = a[gap:] * a[:-gap], a[gap:] * b[:-gap] + b[gap:]
        gap *= 2
    return np.moveaxis(out[:-1] if exclusive else out[1:], 0, axis)
