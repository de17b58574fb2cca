"""Write a kernel once; run it on CUDA, OpenCL GPUs and CPUs."""
