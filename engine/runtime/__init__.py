"""The model on a real device. The only package that imports torch and Triton."""
