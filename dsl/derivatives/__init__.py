"""Derivatives of kernels, as passes from IR to IR. docs/architecture.md has an outline."""
