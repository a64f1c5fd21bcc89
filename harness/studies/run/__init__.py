"""`cbench run`."""
