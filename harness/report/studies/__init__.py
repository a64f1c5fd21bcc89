"""The report of each kind of study."""
