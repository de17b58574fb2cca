"""Puts a kernel in the simple form that both modes of differentiation work on."""
