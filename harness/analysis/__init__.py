"""Pure functions of a run's records."""
