"""Options in, one call, output out."""
