"""`cbench compare`."""
