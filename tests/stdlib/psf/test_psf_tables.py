"""Tables, against closed forms and GalSim."""

import pickle

import numpy as np
import pytest
from gk.stdlib import psf
from harness import assert_same, near, raises
from psf_devices import SPEC


def by_midpoints(profile, radius, fx, fy, samples=200):
    points = (np.arange((2 * radius + 1) * samples) + 0.5) / samples - radius
    values = profile((points[:, None] - fy) ** 2 + (points - fx) ** 2)
    return values.reshape(2 * radius + 1, samples, -1, samples).mean(axis=(1, 3))


@pytest.mark.parametrize(("fwhm", "phases"), [(2.7, 4), (0.4, 3), (9.0, 1)])
def test_profiles_are_integrated_over_the_pixel(fwhm, phases):
    alpha2, sigma2 = fwhm**2 / 4 / (2 ** (1 / 3) - 1), fwhm**2 / (8 * np.log(2))
    for table, profile in [
        (psf.moffat(fwhm, 3, 3, phases), lambda r2: 2 / np.pi / alpha2 * (1 + r2 / alpha2) ** -3),
        (psf.gaussian(fwhm, 3, phases), lambda r2: np.exp(-r2 / 2 / sigma2) / (2 * np.pi * sigma2)),
    ]:
        assert (table.radius, table.phases, table.weights.dtype) == (3, phases, np.float32)
        expected = by_midpoints(profile, 3, fx=1 / phases, fy=0)
        assert_same(table.weights[0, 1], near(expected, 0, 3e-5 * expected.max()))


def test_a_source_far_narrower_than_a_pixel_keeps_its_flux():
    for table in (psf.moffat(1e-4, 4.5, 2, 2), psf.gaussian(1e-4, 2, 2)):
        assert_same(table.weights[1, 1, 2, 2], near(1.0))
        assert_same(table.weights[0, 0, 1:3, 1:3], near(np.full((2, 2), 0.25)))


def test_the_airy_pattern_has_its_known_rings():
    """The first two dark rings, at 1.220 and 2.233 lambda / D, hold 83.8% and 91.0% of the flux."""
    weights = psf.airy(fwhm=10 * 1.02899, radius=24, phases=2).weights[1, 1]
    r = np.hypot(*np.mgrid[-24:25, -24:25])
    assert_same([weights[r <= 12.2].sum(), weights[r <= 22.33].sum()], near([0.8378, 0.9099], 5e-4))


def test_a_table_from_an_image_keeps_its_place_and_flux():
    image = np.zeros((4, 8))
    image[1, 6] = 5  # a quarter of a pixel wide, from 0.5 right of the centre and 0.25 above it
    table = psf.from_image(image, oversampling=4, phases=8)
    assert table.radius == 1
    assert_same(table.weights.sum(axis=(2, 3)), near(np.ones((9, 9))))
    assert table.weights[0, 0].tolist() == [[0, 1, 0], [0, 0, 0], [0, 0, 0]]
    assert table.weights[4, 3].tolist() == [[0, 0, 0], [0, 0.5, 0.5], [0, 0, 0]]


def test_an_oversampled_gaussian_gives_the_gaussian_table():
    line = np.exp(-4 * np.log(2) * (np.arange(-150, 151) / 15 / 3) ** 2)
    expected = psf.gaussian(3, 6, 4).weights
    assert_same(psf.from_image(np.outer(line, line), 15, 6, 4).weights, near(expected, 0, 1e-4))


def test_the_radius_that_loses_a_share():
    table, shares = psf.moffat(2.7, 4.5, 24, 8), np.array([1e-2, 1e-3, 1e-4])
    alpha = 2.7 / 2 / np.sqrt(2 ** (1 / 4.5) - 1)
    radii = table.radius_losing(shares)
    assert_same(radii, near(alpha * np.sqrt(shares ** (-1 / 3.5) - 1), 0, 0.4))
    d = np.arange(-24, 25) + 0.5 - np.arange(9)[:, None] / 8
    r2 = d[:, None, :, None] ** 2 + d[None, :, None, :] ** 2
    for radius, share in zip(radii, shares, strict=True):
        held = [table.weights * (r2 <= r**2) for r in (radius, radius - 0.2)]
        lost = [1 - part.sum(axis=(2, 3), dtype=float).min() for part in held]
        assert lost[0] <= share < lost[1]
    assert table.radius_losing(1e-3) == radii[1]
    assert psf.Table(7 * table.weights).radius_losing(1e-3) == radii[1]
    with raises(ValueError, "lies past this table's radius of 6"):
        psf.airy(2, 6, 2).radius_losing(1e-3)


def test_a_table_is_its_own_copy_and_pickles():
    weights = np.ones((2, 2, 3, 3), np.float32)
    table = psf.Table(weights)
    weights[...] = 0
    assert pickle.loads(pickle.dumps(table)).weights.all() and not table.weights.flags.writeable


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: psf.Table(np.ones((3, 3))), "not (3, 3)"),
        (lambda: psf.Table(np.ones((2, 3, 3, 3))), "not (2, 3, 3, 3)"),
        (lambda: psf.Table(np.ones((2, 2, 4, 4))), "2R + 1"),
        (lambda: psf.Table(np.ones((2, 2, 3, 5))), "2R + 1"),
        (lambda: psf.Table(np.ones((1, 1, 3, 3))), "P at least 1"),
        (lambda: psf.Table(np.full((2, 2, 1, 1), np.nan)), "nan at (0, 0, 0, 0)"),
        (lambda: psf.Table(np.full((2, 2, 1, 1), 1e300)), "finite in float32"),
        (lambda: psf.moffat(0), "fwhm must be finite and above 0"),
        (lambda: psf.moffat(2, beta=1), "beta must be finite and above 1"),
        (lambda: psf.moffat(1e-200), "fwhm must be from 1e-09 to 1e+09"),
        (lambda: psf.moffat(2, beta=1e308), "beta must be from"),
        (lambda: psf.airy(10**400), "fwhm must be from"),
        (lambda: psf.from_image(np.ones((3, 3)), 1e17), "oversampling must be from"),
        (lambda: psf.from_image(np.full((3, 3), 1e308), 1), "the image's sum"),
        (lambda: psf.gaussian(np.nan), "fwhm"),
        (lambda: psf.gaussian(2, radius=-1), "radius"),
        (lambda: psf.gaussian(2, radius=10**5), "at most"),
        (lambda: psf.airy(2, phases=0), "phases"),
        (lambda: psf.airy(1e-6), "too narrow"),
        (lambda: psf.from_image(np.ones(5), 2), "two axes"),
        (lambda: psf.from_image(np.zeros((5, 5)), 2), "the image's sum"),
    ],
)
def test_malformed_tables(make, text):
    with raises(ValueError, text):
        make()


def test_stars_agree_with_galsim():
    galsim = pytest.importorskip("galsim")
    places = [(0, 0), (0.5, 0.5), (1 / 64, 33 / 64), *np.random.default_rng(0).random((3, 2))]
    for table, profile in [
        (psf.moffat(fwhm=2.7, beta=4.5, radius=24, phases=32), galsim.Moffat(4.5, fwhm=2.7)),
        (psf.airy(fwhm=2.7, radius=8), galsim.Airy(lam_over_diam=2.7 / 1.028994)),
    ]:
        for fx, fy in places:
            renderer = psf.Renderer(15, 15, table, channels=1, device=SPEC)
            renderer.add(7 + fx, 7 + fy, flux=1, radius=12)
            options = {"scale": 1, "offset": (fx - 0.5, fy - 0.5), "dtype": np.float64}
            drawn = profile.drawImage(nx=15, ny=15, method="real_space", **options).array
            assert_same(np.asarray(renderer.image())[..., 0], near(drawn, 0, 1e-3 * drawn.max()))
