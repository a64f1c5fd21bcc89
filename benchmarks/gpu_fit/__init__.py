"""The parts of benchmarks/accuracy.py: public measurements, and the fit of the cost model to them."""
