"""Benchmarks and studies. Each writes its data and a plot. Run one with `python -m experiments.NAME`."""
