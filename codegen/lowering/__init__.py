"""Passes that bring one site closer to C, before and after its schedule is chosen."""
