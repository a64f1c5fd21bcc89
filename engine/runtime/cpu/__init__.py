"""The CPU path: the forward pass in C, how it is built, and the settings of its process."""
