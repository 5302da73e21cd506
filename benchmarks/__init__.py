"""Every figure in docs/performance.md and in README.md here. Run `python -m benchmarks`."""
