"""Renders a star catalogue as a map of the whole sky: a tone-mapped PNG, and linear fluxes."""

import argparse
import csv
import sys
from pathlib import Path

import catalogue
import numpy as np
from gk.stdlib import psf
from PIL import Image

SUN = 0.65  # the Sun's B-V colour index, used for a star that has none
FAINTEST = 1e-3  # a star's wings are cut where they hold this much flux; magnitude 6 has 1


def synthetic(count, seed=0):
    """Stars that crowd towards a tilted band, with three times as many at each magnitude."""
    rng = np.random.default_rng(seed)
    along = rng.uniform(0, 2 * np.pi, count)
    z = rng.uniform(-1, 1, count) * np.where(rng.random(count) < 0.5, 1, rng.random(count) / 4)
    x, y = np.sqrt(1 - z**2) * (np.cos(along), np.sin(along))
    y, z = 0.5 * y - 0.75**0.5 * z, 0.75**0.5 * y + 0.5 * z
    mag = np.maximum(9 - rng.exponential(1 / np.log(3), count), -1.5)
    return np.degrees(np.arctan2(y, x)), np.degrees(np.arcsin(z)), mag, rng.normal(0.7, 0.5, count)


def project(ra, dec, width, centre):
    """Hammer's equal-area map, with north up and east to the left, in pixels."""
    half, dec = np.radians((ra - centre + 180) % 360 - 180) / 2, np.radians(dec)
    scale = 0.99 / np.sqrt(1 + np.cos(dec) * np.cos(half))
    x, y = scale * np.cos(dec) * np.sin(half), scale * np.sin(dec)
    return (1 - x) * width / 2, (1 - y) * width / 4


def colours(b_v):
    """A black body's red, green and blue, with a mean of 1, and white at 6500 K."""
    b_v = np.clip(np.nan_to_num(b_v, nan=SUN), -0.4, 2.5)
    kelvin = 4600 * (1 / (0.92 * b_v + 1.7) + 1 / (0.92 * b_v + 0.62))
    hc_over_k = 14388 / np.array([0.61, 0.55, 0.465])
    rgb = np.expm1(hc_over_k / 6500) / np.expm1(hc_over_k / kelvin[:, None])
    return rgb / rgb.mean(axis=1, keepdims=True)


def render(ra, dec, mag, b_v, width=3840, centre=90.0, device=None):
    table = psf.moffat(fwhm=2.4, beta=2.5, radius=24, phases=16)
    flux = 10 ** (-0.4 * (mag - 6))
    radius = table.radius_losing(np.clip(FAINTEST / flux, 1e-3, 0.02))
    renderer = psf.Renderer(width, width // 2, table, method="tiled", device=device)
    renderer.add(*project(ra, dec, width, centre), flux, color=colours(b_v), radius=radius)
    return np.asarray(renderer.image())


def tone_map(linear, exposure):
    """Saturates smoothly, as film does, and applies a display's gamma."""
    return np.rint(255 * (-np.expm1(-exposure * linear)) ** (1 / 2.2)).astype(np.uint8)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "catalogue", nargs="?", type=Path, help="a CSV of ra, dec, mag and b_v; else random stars"
    )
    parser.add_argument("--ra-hours", action="store_true", help="ra is in hours, not degrees")
    parser.add_argument("--width", type=int, default=3840)
    parser.add_argument("--centre", type=float, default=90, help="the middle's ra, in degrees")
    parser.add_argument("--exposure", type=float, default=0.6)
    parser.add_argument("--device", help="such as cuda or opencl:cpu")
    parser.add_argument("--out", type=Path, default=Path("out/stars.png"))
    args = parser.parse_args(argv)
    if args.width < 2 or not 0 < args.exposure < np.inf or not np.isfinite(args.centre):
        parser.error("the width must be at least 2, the exposure positive, and the centre finite")

    if args.catalogue is None:
        stars = synthetic(100_000)
    else:
        try:
            stars, skipped = catalogue.read(args.catalogue, args.ra_hours)
        except (OSError, ValueError, csv.Error) as error:
            sys.exit(f"{args.catalogue}: {error}")
        if skipped:
            print(
                f"Skipped {len(skipped)} rows with no position or magnitude, from line {skipped[0]}"
            )
    linear = render(*stars, args.width, args.centre, args.device)

    args.out.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(tone_map(linear, args.exposure)).save(args.out, "PNG")
    np.save(args.out.with_suffix(".npy"), linear)
    print(f"{len(stars[0]):,} stars, {np.isnan(stars[3]).sum():,} of them with no colour")
    print(f"Wrote {args.out} and {args.out.with_suffix('.npy')}")


if __name__ == "__main__":
    main()
