"""Workloads in, records out, and everything that a user sees computed from those records."""
