"""Adds point sources to an image, each spread by a tabulated point-spread function."""

from ._renderer import Renderer, Stats
from ._tables import Table, airy, from_image, gaussian, moffat

__all__ = ["Renderer", "Stats", "Table", "airy", "from_image", "gaussian", "moffat"]
