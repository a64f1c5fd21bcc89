"""Sends a schedule over HTTP."""
