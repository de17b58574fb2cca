"""The examples of spiking networks."""

import re
import runpy

import numpy as np
import pytest
from harness import ROOT

Image = pytest.importorskip("PIL.Image")


def figures(name, folder, capsys, pattern, *options):
    main = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]
    main([*options, f"--out={folder / 'new' / 'picture.png'}"])
    with Image.open(folder / "new" / "picture.png") as picture:
        assert len(np.unique(np.asarray(picture))) > 4
    return [float(found) for found in re.findall(pattern, capsys.readouterr().out)]


def test_the_balanced_network_fires_sparsely(tmp_path, capsys):
    rates = figures("balanced", tmp_path, capsys, r"([\d.]+) Hz", "--neurons=500", "--steps=200")
    assert rates == pytest.approx([20, 20], rel=0.5)


def test_the_classifier_reads_its_digits(tmp_path, capsys):
    (right,) = figures("classifier", tmp_path, capsys, r"([\d.]+)%", "--trials=100")
    assert right > 90
