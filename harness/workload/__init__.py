"""From a workload file or a trace to a schedule."""
