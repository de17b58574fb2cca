"""Analyses and rewrites that both planning and lowering use."""
