"""Finds out which iterations of a parallel loop can touch the same element. It rewrites nothing."""
