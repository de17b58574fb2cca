"""Schedules: how the iterations of a site are shared among a device's threads."""
