"""Triton kernels. Each has a plain twin in `engine.runtime.torch_ops` or beside it."""
