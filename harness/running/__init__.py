"""One measurement: running a schedule, probing a target, and writing what came of it."""
