"""Fitting a cost profile to a server."""
