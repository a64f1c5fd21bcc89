"""Each module measures one claim of docs/performance.md. Run one with `python -m benchmarks.NAME`."""
