"""The schedule for CPUs."""
