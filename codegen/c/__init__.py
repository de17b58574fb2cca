"""Prints lowered IR as CUDA or OpenCL C. Earlier passes have decided what each thread does."""
