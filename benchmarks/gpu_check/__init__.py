"""Checks the CUDA path on a GPU, with no network: `make gpu-check`. See docs/gpu.md."""
