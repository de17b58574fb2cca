"""The reference interpreter: what every device must agree with, in NumPy.

A nest's iterations run side by side as tasks, a bounded number at a time.
"""

from .machine import interpret

__all__ = ["interpret"]
