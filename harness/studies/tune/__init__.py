"""`cbench tune`."""
