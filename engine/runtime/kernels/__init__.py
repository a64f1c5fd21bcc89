"""The Triton kernels of the CUDA path. Tests compare each with its torch implementation."""
