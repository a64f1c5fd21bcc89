"""The kinds of layer. Each says what it weighs, what it stores, and what it reads and computes, on one of `tp` GPUs."""
