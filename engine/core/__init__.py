"""Scheduling as plain data and arithmetic: no torch, no I/O, no clock."""
