"""Rewrites of the IR that are part of a program's meaning, so the interpreter runs them too."""
