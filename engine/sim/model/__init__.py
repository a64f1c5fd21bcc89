"""What is served, and where: models, checkpoints, GPUs, servers, the parallel layout and memory."""
