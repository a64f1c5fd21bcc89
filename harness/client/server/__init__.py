"""Learns about the server: what it is, what it accepts, and what it reports during a run."""
