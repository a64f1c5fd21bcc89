"""What is served, and where: models, checkpoints, GPUs, the parallel layout and memory."""
