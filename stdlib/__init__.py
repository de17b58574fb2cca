"""Algorithms written in gk, with thin Python that allocates and calls."""
