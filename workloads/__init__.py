"""The shipped workloads, installed as cbench.workloads."""
