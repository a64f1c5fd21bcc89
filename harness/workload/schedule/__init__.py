"""Arrivals, lengths and prompts, drawn from a workload's seed."""
