"""What every search shares: the evaluator, bisection, the space of settings and levels of load."""
