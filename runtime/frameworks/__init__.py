"""Kernels as functions of other libraries, which their autograd can differentiate."""
