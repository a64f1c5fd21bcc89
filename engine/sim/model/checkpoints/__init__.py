"""Reads what a checkpoint's configuration files say of its layers, formats and context."""
