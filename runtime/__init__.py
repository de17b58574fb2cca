"""Runs compiled kernels: devices, memory, streams, calls and lazy arrays.

docs/runtime.md explains the layers, and follows one call through them.
"""

from pathlib import Path

LIBRARY = Path(__file__).resolve().parent.parent / "stdlib"  # where `from std.NAME import` looks
