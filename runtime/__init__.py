"""Makes a launch plan run: devices, memory, arguments and the compile cache."""

from pathlib import Path

LIBRARY = Path(__file__).resolve().parent.parent / "stdlib"  # where `from std.NAME import` looks
