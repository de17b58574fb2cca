"""Filling arrays with counter-based random numbers, which are the same on every device.

Element k of `out`, in row-major order, is draw `draw + k` of the stream. Kernels get the same
numbers from `std.random`.
"""

from __future__ import annotations

from typing import Any

from ._load import load

__all__ = ["bits", "normal", "uniform"]


def bits[Out](out: Out, seed: Any, stream: Any = 0, draw: Any = 0) -> Out:
    """Fills an array of `uint32` with random bits, and returns it."""
    load("random").fill_bits(out, seed, stream, draw)
    return out


def uniform[Out](out: Out, seed: Any, stream: Any = 0, draw: Any = 0) -> Out:
    """Fills an array of `float32` or `float64` uniformly from [0, 1), and returns it."""
    load("random").fill_uniform(out, seed, stream, draw)
    return out


def normal[Out](out: Out, seed: Any, stream: Any = 0, draw: Any = 0) -> Out:
    """Fills an array of `float32` or `float64` from the standard normal, and returns it."""
    load("random").fill_normal(out, seed, stream, draw)
    return out
