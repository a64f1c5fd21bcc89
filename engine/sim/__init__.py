"""The real scheduler and loop against a cost model, in virtual time."""
