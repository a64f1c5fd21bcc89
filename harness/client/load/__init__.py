"""Sends a schedule from worker processes, and makes a record of each request."""
