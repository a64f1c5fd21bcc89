"""The shipped workloads, installed as harness.workloads."""
