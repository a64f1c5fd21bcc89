"""What a command does: one run, or several on one schedule."""
