"""Calibration and cost of the `reference` test. Run `python -m benchmarks.reference --help`."""
