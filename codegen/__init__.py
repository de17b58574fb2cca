"""From typed IR to a launch plan with CUDA or OpenCL C source. Nothing here opens a device."""
