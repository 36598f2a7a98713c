"""Benchmarks. docs/performance.md gives their method and their results."""
