"""Point-spread tables: the share of a source's flux that each nearby pixel gets.

A table has a set of weights for each *phase*, which is a position of the source within its pixel.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .. import _call

Host = np.ndarray[Any, Any]

_MOST_WEIGHTS = 2**30  # kernels index the table with 32 bits
_MOST_NODES = 30_000  # limits the quadrature points along one axis
_EXTREME = 1e9  # limits a profile's parameters; far past it, the integrals overflow or cancel
_RADIUS_STEPS = 16  # `radius_losing` works in this many steps a pixel
_AIRY_HALF = 1.616339948310703  # where (2 J1(x) / x)^2 is 1/2


def whole(value: Any, name: str, least: int, most: int | None = None) -> int:
    """An integer argument. A float such as 1e9 will do."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number: Any = value
    if not (least <= number < math.inf and number % 1 == 0 and (most is None or number <= most)):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be an integer {bounds}, not {value}")
    return int(number)


def _above(value: Any, name: str, bound: float = 0) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    number = value if isinstance(value, int) else float(value)  # an int may fit no float
    if not bound < number < math.inf:
        raise ValueError(f"{name} must be finite and above {bound}, not {value}")
    if not 1 / _EXTREME <= number <= _EXTREME:
        raise ValueError(f"{name} must be from {1 / _EXTREME:g} to {_EXTREME:g}, not {value}")
    return float(value)


def _finite(values: Any, dtype: Any, what: str) -> Host:
    given = np.asarray(_call.array(values))
    _call.require(given.dtype, _call.REAL, what)
    with np.errstate(over="ignore"):
        copy = np.array(given, dtype, order="C")
    if not np.isfinite(copy).all():
        index = tuple(np.argwhere(~np.isfinite(copy))[0].tolist())
        raise ValueError(
            f"{what} must be finite in {copy.dtype}, but has {given[index]} at {index}"
        )
    return copy


class Table:
    """Weights `[P + 1, P + 1, 2R + 1, 2R + 1]`, by phase in y and x, `dy + R` and `dx + R`."""

    def __init__(self, weights: Any) -> None:
        self._weights = _finite(weights, np.float32, "a table")
        shape = self._weights.shape
        square = len(shape) == 4 and shape[0] == shape[1] and shape[2] == shape[3]
        if not square or shape[0] < 2 or shape[2] % 2 == 0:
            raise ValueError(
                f"a table has shape (P + 1, P + 1, 2R + 1, 2R + 1) with P at least 1, not {shape}"
            )
        _sizes(self.radius, self.phases)
        self._flux: float | None = None  # the total flux, inside the table or not, if it is known

    @property
    def weights(self) -> Host:
        """The weights, as read-only `float32`."""
        view = self._weights.view()
        view.flags.writeable = False
        return view

    @property
    def phases(self) -> int:
        return int(self._weights.shape[0]) - 1

    @property
    def radius(self) -> int:
        return int(self._weights.shape[2]) // 2

    def radius_losing(self, share: Any) -> Any:
        """The support radius that holds all but `share` of the flux, at every phase.

        `share` may be an array. It is a ValueError if more than that lies past the table.
        """
        shares = _finite(share, np.float64, "the share")
        lost = self._losses
        if (shares < lost[-1]).any():
            raise ValueError(
                f"no radius loses only {shares.min():.3g} of the flux: "
                f"{lost[-1]:.3g} lies past this table's radius of {self.radius}"
            )
        return np.searchsorted(-lost, -shares) / _RADIUS_STEPS

    @cached_property
    def _losses(self) -> Host:
        """For each candidate radius, the largest share of the flux that any phase loses.

        Negative weights could make a larger radius lose more, so each entry covers those too.
        """
        offsets = _left_edges(self.radius, self.phases) + 0.5
        steps = 2 * (self.radius + 1) * _RADIUS_STEPS
        worst = np.zeros(steps)
        for py, px in np.ndindex(self._weights.shape[:2]):
            rings = np.ceil(np.hypot(offsets[py, :, None], offsets[px]) * _RADIUS_STEPS)
            held = np.bincount(rings.astype(int).ravel(), self._weights[py, px].ravel(), steps + 1)
            beyond = np.cumsum(held[::-1])[::-1]
            flux = beyond[0] if self._flux is None else self._flux
            if flux <= 0:
                raise ValueError(f"the table has no flux at phase {(py, px)}")
            missing = 1 - beyond[0] / flux
            rounding = missing < np.finfo(np.float32).eps
            worst = np.maximum(worst, beyond[1:] / flux + (0 if rounding else missing))
        return np.maximum.accumulate(worst[::-1])[::-1]

    def __repr__(self) -> str:
        return f"<psf.Table of radius {self.radius} with {self.phases} phases>"


def _sizes(radius: Any, phases: Any) -> tuple[int, int]:
    radius, phases = whole(radius, "radius", 0), whole(phases, "phases", 1)
    if (size := ((phases + 1) * (2 * radius + 1)) ** 2) > _MOST_WEIGHTS:
        raise ValueError(
            f"radius {radius} with {phases} phases makes {size:,} weights, "
            f"and a table holds at most {_MOST_WEIGHTS:,}"
        )
    return radius, phases


def _left_edges(radius: int, phases: int) -> Host:
    """Each pixel's left edge relative to the source, indexed by phase and pixel offset."""
    edges: Host = np.arange(-radius, radius + 1) - np.arange(phases + 1)[:, None] / phases
    return edges


def _of_unit_flux(weights: Host) -> Table:
    table = Table(weights)
    table._flux = 1.0
    return table


def _integrate(
    profile: Callable[[Host], Host], detail: Callable[[float], float], radius: int, phases: int
) -> Table:
    """Integrates `profile(r ** 2)`, which is smooth over a length of `detail(r)`.

    Every pixel at every phase is a block of cells that are `1 / phases` wide, so one quadrant of
    cells is integrated, by Gauss-Legendre rules on panels within them.
    """
    points, shares = np.polynomial.legendre.leggauss(3)
    edges, firsts = [0.0], []
    for cell in range((radius + 1) * phases):
        firsts.append((len(edges) - 1) * len(points))
        while edges[-1] < (end := (cell + 1) / phases):
            edges.append(min(edges[-1] + detail(edges[-1]) / 6, end))
            if len(edges) * len(points) > _MOST_NODES + 3 * (radius + 1) * phases:
                raise ValueError(f"the profile is too narrow to integrate out to radius {radius}")
    halves = np.diff(edges)[:, None] / 2
    squares = (np.array(edges[:-1])[:, None] + halves * (points + 1)).ravel() ** 2
    widths = (halves * shares).ravel()
    rows = zip(np.split(squares, firsts[1:]), np.split(widths, firsts[1:]), strict=True)
    cells = np.array(
        [np.add.reduceat(w @ profile(y[:, None] + squares) * widths, firsts) for y, w in rows]
    )
    for _ in range(2):
        mirrored = np.concatenate([cells[::-1], cells])
        cells = sliding_window_view(mirrored, phases, axis=0).sum(axis=-1).T
    starts = np.rint((_left_edges(radius, phases) + radius + 1) * phases).astype(int)
    return _of_unit_flux(cells[starts[:, None, :, None], starts[None, :, None, :]])


def moffat(fwhm: float, beta: float = 4.5, radius: int = 24, phases: int = 32) -> Table:
    """The profile `(1 + (r / alpha) ** 2) ** -beta` of unit flux. Lengths are in pixels."""
    fwhm, beta = _above(fwhm, "fwhm"), _above(beta, "beta", 1)
    alpha = fwhm / (2 * math.sqrt(math.expm1(math.log(2) / beta)))
    peak = (beta - 1) / (math.pi * alpha**2)
    return _integrate(
        lambda r2: peak * np.exp(-beta * np.log1p(r2 / alpha**2)),
        lambda r: max(fwhm, r) / 2,
        *_sizes(radius, phases),
    )


def gaussian(fwhm: float, radius: int = 24, phases: int = 32) -> Table:
    """A Gaussian of unit flux. Lengths are in pixels."""
    scale = 2 * math.sqrt(math.log(2)) / _above(fwhm, "fwhm")
    # The far side mirrors the near one, where erfc keeps the tail's small values.
    centres = abs(_left_edges(*_sizes(radius, phases)) + 0.5)
    erfc = np.vectorize(math.erfc)
    line = (erfc((centres - 0.5) * scale) - erfc((centres + 0.5) * scale)) / 2
    return _of_unit_flux(line[:, None, :, None] * line[None, :, None, :])


def airy(fwhm: float, radius: int = 24, phases: int = 32) -> Table:
    """A clear round aperture's pattern, of unit flux. `fwhm` is 1.029 lambda / D, in pixels."""
    fwhm = _above(fwhm, "fwhm")
    k = 2 * _AIRY_HALF / fwhm
    # Near the centre, J1 is interpolated between values of Bessel's integral.
    near = np.linspace(1e-9, 30, 60_001)
    angles = (np.arange(24) + 0.5) * np.pi / 48
    ratios = (np.sin(near[:, None] * np.sin(angles)) * np.sin(angles)).mean(axis=1) / near

    def profile(r2: Host) -> Host:
        x = k * np.sqrt(r2)
        far = np.maximum(x, near[-1])
        even, odd = 1 + 15 / 128 / far**2, 3 / 8 / far - 105 / 1024 / far**3
        turn = far - 0.75 * np.pi
        hankel = np.sqrt(2 / (np.pi * far)) * (even * np.cos(turn) - odd * np.sin(turn))
        ratio: Host = np.where(x < far, np.interp(x, near, ratios), hankel / far)
        intensity: Host = np.square(k * ratio) / math.pi
        return intensity

    return _integrate(profile, lambda r: fwhm, *_sizes(radius, phases))


def from_image(
    image: Any, oversampling: float, radius: int | None = None, phases: int = 32
) -> Table:
    """A picture of a source, with `oversampling` samples along a pixel, scaled to unit flux.

    The source is at the picture's centre, and a sample's flux is spread evenly over its square.
    By default the radius holds the whole picture.
    """
    samples = _finite(image, np.float64, "the image")
    oversampling = _above(oversampling, "oversampling")
    if samples.ndim != 2:
        raise ValueError(f"the image must have two axes, but its shape is {samples.shape}")
    with np.errstate(over="ignore", invalid="ignore"):
        flux = samples.sum()
    if not 0 < flux < math.inf:
        raise ValueError(f"the image's sum must be finite and above 0, not {flux}")
    if radius is None:
        radius = math.ceil(max(samples.shape) / 2 / oversampling)
    edges = _left_edges(*_sizes(radius, phases))

    def overlaps(count: int) -> Host:
        """The share of each sample that lies in each pixel."""
        start = edges.reshape(-1, 1) * oversampling + count / 2 - np.arange(count)
        shares: Host = np.clip(start + oversampling, 0, 1) - np.clip(start, 0, 1)
        return shares

    sums = overlaps(samples.shape[0]) @ (samples / flux) @ overlaps(samples.shape[1]).T
    return _of_unit_flux(sums.reshape(edges.shape * 2).transpose(0, 2, 1, 3))
