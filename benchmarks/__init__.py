"""Run ``python -m benchmarks --help``. docs/benchmarks.md describes the method."""
