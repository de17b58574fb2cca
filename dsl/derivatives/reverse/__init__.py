"""Reverse mode. sweeps.py has the outline."""
