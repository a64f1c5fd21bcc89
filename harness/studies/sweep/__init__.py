"""`cbench sweep`."""
