"""The report's pages, installed as harness.templates."""
