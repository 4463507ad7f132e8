"""Seven differential equations, solved against the clock: `python -m benchmarks.pde --help`."""
