"""The reference interpreter, in NumPy. Every device must give the same results.

`machine` explains how it works.
"""

from .machine import interpret

__all__ = ["interpret"]
