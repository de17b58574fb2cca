"""Calling a kernel or a `def` from Python."""
