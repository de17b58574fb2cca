"""Turns a plan into Python that launches its sites."""
