"""Prints lowered IR as CUDA or OpenCL C. It decides nothing."""
