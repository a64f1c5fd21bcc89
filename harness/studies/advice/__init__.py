"""Tested advice for a run that missed its SLO."""
