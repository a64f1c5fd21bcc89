"""The workload file: its keys, its units and the command line's overrides."""
