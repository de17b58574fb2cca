"""The star map, its catalogue reader, and images summed by Dask."""

import importlib
import os
from pathlib import Path

import numpy as np
import pytest
from gk.stdlib import psf
from harness import ROOT, assert_same, near, raises
from psf_devices import SPEC

Image = pytest.importorskip("PIL.Image")

CSV = "name,ra_deg,dec_deg,vmag,b_v\nAlpha é,88.5,7.25,0.5,1.5\nBeta,78.75,-8.5,-0.25,\n"
STARS = np.array([[88.5, 78.75], [7.25, -8.5], [0.5, -0.25], [1.5, np.nan]])


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        patch.setenv("GK_DEVICE", SPEC)
        yield importlib.import_module


@pytest.fixture
def read(example, tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "stars.csv").write_bytes(text.encode(encoding))
        return example("catalogue").read(tmp_path / "stars.csv", **options)

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CSV, "utf-8"),
        (
            "```\n" + CSV.replace("b_v\n", "b_v\n,deg,deg,mag,mag\n--,--,--,--,--\n") + "```",
            "utf-8",
        ),
        (CSV.upper().replace("\n", "\r\n"), "utf-8-sig"),
        (CSV.replace(",", "\t").replace("\n", "\r"), "utf-16"),
        ("sep=;\n" + CSV.replace(",", ";").replace(".", ",") + ";;;;\n", "cp1252"),
        ("Bright stars\n\n# a note\n" + CSV.replace(",", " , ").replace("-", "−"), "utf-8"),
        (CSV.replace(",\n", ",N/A\n").replace(",", "|"), "utf-8"),
        (CSV.replace(",\n", "\n").replace("88.5", '"88,5"'), "utf-8"),
        (CSV.replace("ra_deg,dec_deg,vmag,b_v", "RA (deg),Declination,V mag,B-V"), "utf-8"),
        (CSV.replace("88.5", "05:54:00").replace("-8.5", "-08 30 00.0"), "utf-8"),
    ],
)
def test_catalogues_as_people_save_them(read, text, encoding):
    stars, skipped = read(text, encoding)
    assert_same(stars, near(STARS, 1e-14))
    assert not skipped


def test_hours_and_blank_positions(read):
    stars, skipped = read("mag,dec,ra\n1,2,3\n1,,3\n", ra_hours=True)
    assert_same(stars[:, 0], [45, 2, 1, np.nan])
    assert skipped == [3]
    assert read("mag,dec,ra\nmag,deg,h\n1,2,3\n")[0][0] == 45


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        (CSV.replace("vmag", "size"), "no header"),
        (CSV.replace("name", "RA"), "two columns"),
        (CSV.splitlines()[0], "no row"),
        (CSV.replace("7.25", "north"), "line 2: dec is 'north'"),
        (CSV.replace("-8.5", "-98.5"), "line 3: dec is '-98.5', which is outside"),
        (CSV.replace(".", ","), "line 2: it has 9 cells"),
    ],
)
def test_bad_catalogues(read, text, message):
    with raises(ValueError, message):
        read(text)


def test_a_catalogue_becomes_a_picture_and_fluxes(example, tmp_path):
    (tmp_path / "one.csv").write_text("ra,dec,mag,b_v\n120,30,1,1.5\n")
    example("stars").main([str(tmp_path / "one.csv"), "--width=200", f"--out={tmp_path / 'a.png'}"])
    linear = np.load(tmp_path / "a.npy")
    assert_same(linear.sum() / 3, near(100, 2e-3))  # five magnitudes brighter than 6
    row, column, channel = np.unravel_index(linear.argmax(), linear.shape)
    assert (row, column, channel) == (31, 83, 0)  # above and left of the centre, and red
    with Image.open(tmp_path / "a.png") as picture:
        assert picture.size == (200, 100) and picture.getpixel((83, 31))[0] == 255


def test_with_no_catalogue_it_makes_a_field(example, tmp_path, capsys):
    example("stars").main(["--width=200", f"--out={tmp_path / 'a.png'}"])
    assert "100,000 stars" in capsys.readouterr().out
    assert np.load(tmp_path / "a.npy")[40:60, 50:150].min() > 0


@pytest.mark.skipif("GK_TEST_DATA" not in os.environ, reason="needs hipparcos.csv in GK_TEST_DATA")
def test_sirius_is_the_brightest_star_of_hipparcos(example):
    path, stars = Path(os.environ["GK_TEST_DATA"], "hipparcos.csv"), example("stars")
    columns, skipped = example("catalogue").read(path)
    assert (columns.shape, np.isnan(columns[3]).sum(), skipped) == ((4, 118_216), 1279, [])
    grey = stars.render(*columns, width=800).sum(axis=2)
    x, y = stars.project(101.287, -16.716, 800, 90)
    assert np.unravel_index(grey.argmax(), grey.shape) == (int(y), int(x))


@pytest.mark.slow
def test_dask_sums_the_images_of_partitions(example):
    distributed = pytest.importorskip("dask.distributed")
    module, table = example("dask_psf"), psf.gaussian(2, 4, 4)
    parts = [module.galaxy(seed, 700, 48) for seed in range(3)]
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    expected = module.render(joined, table, 48)
    with module.local_cluster(1, SPEC) as cluster, distributed.Client(cluster):
        assert_same(module.total_image(parts, table, 48).compute(), near(expected, 1e-12))
